"""Validated settings, and the registries that turn a name into a component.

A saved model holds names, never import paths, so loading one cannot run its author's code.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from cite.errors import CiteError
from cite.storage import file_digest


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=()
    )

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Each setting's default, as a config shows it. "???" marks one that has none."""
        return {
            name: "???" if field.is_required() else to_jsonable_python(_default_of(field))
            for name, field in cls.model_fields.items()
        }


def _default_of(field: FieldInfo) -> object:
    return field.get_default(call_default_factory=True, validated_data={})


class Component(Settings):
    """Something chosen by `name` in a config; its fields are its settings."""

    name: str = ""

    def source_digest(self) -> str:
        """Changes when the file that defines this component does."""
        try:
            return file_digest(Path(inspect.getfile(type(self))))
        except OSError, TypeError:  # defined in a notebook or a shell
            return str(id(type(self)))


def parse[Kind: BaseModel](kind: type[Kind], values: object, where: str = "") -> Kind:
    """Validate `values`, naming the first wrong setting as the user would type it."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(str(part) for part in (where, *fault["loc"]) if part != "")
        message = fault["msg"].removeprefix("Value error, ").rstrip(".")
        given = "" if isinstance(fault["input"], dict) else f"={fault['input']}"
        raise CiteError(f"{key}{given}: {message}." if key else f"{message}.") from None


class Registry[Kind: Component]:
    def __init__(self, group: str) -> None:
        self.group = group
        self.classes: dict[str, type[Kind]] = {}

    def register[Class: type](self, name: str) -> Callable[[Class], Class]:
        def add(component: Class) -> Class:
            self.classes[name] = component
            return component

        return add

    def build(self, settings: Mapping[str, Any]) -> Kind:
        kind = self.find(str(settings.get("name")))
        return parse(kind, dict(settings), self.group)

    def find(self, name: str) -> type[Kind]:
        if name not in self.classes:
            load_installed_plugins()
        if name not in self.classes:
            raise CiteError(
                f"{self.group}: {name!r} is not one of {', '.join(sorted(self.classes))}. "
                "If it is your own, import its module first: plugins=[MODULE]."
            )
        return self.classes[name]


@cache
def load_installed_plugins() -> None:
    for plugin in entry_points(group="cite.plugins"):
        plugin.load()
