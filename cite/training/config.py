"""From Hydra's overrides, or from Python's keywords, to plain values.

Each default stands in its class. The files in conf/ hold only presets.
"""

import importlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.resources import files
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, NamedTuple

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.initialize import get_gh_backup, restore_gh_from_backup
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic_core import PydanticSerializationError, to_jsonable_python

from cite.datasets import DATASETS, Dataset, recognise
from cite.errors import CiteError, reason
from cite.features import FEATURES
from cite.features.encoders import REGISTRIES as ENCODER_REGISTRIES
from cite.grounding.run_folder import dotted
from cite.model import ASSIGNMENTS, NETWORKS
from cite.model.instances import InstanceHead
from cite.model.reader import Reader
from cite.registry import Registry, load_installed_plugins
from cite.training.options import EvaluateOptions, TrainOptions

REGISTRIES: dict[str, Registry[Any]] = {
    registry.group: registry for registry in (DATASETS, FEATURES, NETWORKS, ASSIGNMENTS)
} | ENCODER_REGISTRIES
CHOICES = (*REGISTRIES, "recipe", "system", "study")  # the config groups

type Task = Literal["train", "evaluate"]


class Config(NamedTuple):
    values: dict[str, Any]  # resolved
    typed: list[str]  # the dotted keys that the user gave

    def typed_in(self, *groups: str) -> list[str]:
        return [key for key in self.typed if key.partition(".")[0] in groups]


def compose(
    task: Task,
    overrides: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    config_dir: Path | None = None,
) -> Config:
    """What the script would get from these overrides, with nested `settings` on top."""
    chosen, given = _split_choices(_plain(settings or {}))
    overrides = completed([*overrides, *chosen], given)
    with ExitStack() as stack:
        stack.callback(restore_gh_from_backup, get_gh_backup())  # the caller may use Hydra too
        stack.enter_context(explaining())
        GlobalHydra.instance().clear()
        hydra.initialize_config_module("cite.conf")
        searched = []
        if config_dir:
            quoted = QuotedString(f"file://{config_dir.absolute()}", Quote.single).with_quotes()
            searched = [f"hydra.searchpath=[{quoted}]"]
        return resolve(task, hydra.compose(task, [*overrides, *searched]), overrides, given)


def name_or_root(dataset: str | PathLike[str]) -> dict[str, Any]:
    is_name = isinstance(dataset, str) and dataset in DATASETS.classes
    return {"name" if is_name and not Path(dataset).exists() else "root": dataset}


def completed(
    overrides: list[str], given: Mapping[str, Any], recognising: bool = True
) -> list[str]:
    """Make Hydra ready for these overrides, and add the format or network that they imply."""
    with explaining():
        parsed = OverridesParser.create().parse_overrides(overrides)

    def values_of(key: str) -> list[Any]:
        typed = [value for one in parsed if one.key_or_group == key for value in _values(one)]
        return [dotted(given)[key]] if key in dotted(given) else typed

    for modules in values_of("plugins"):
        import_plugins(modules)
    store_defaults()
    keys = [override.key_or_group for override in parsed] + list(dotted(given))
    heads_own = InstanceHead.model_fields.keys() - Reader.model_fields.keys()
    if "model" not in keys and any(f"model.{setting}" in keys for setting in heads_own):
        overrides = [*overrides, "model=instances"]
    # A study, or a group of the user's own, may choose the data set.
    by_own_group = any(one.is_add() and "." not in one.key_or_group for one in parsed)
    if by_own_group or not recognising or {"dataset", "study"} & set(keys):
        return overrides
    if any(key.startswith("dataset.parts") for key in keys):
        return [*overrides, "dataset=mixture"]
    names = sorted({recognise(Path(str(root))) for root in values_of("dataset.root")})
    if len(names) > 1:
        raise CiteError(f"A sweep's folders must be in one format, not {' and '.join(names)}.")
    return [*overrides, *(f"dataset={name}" for name in names)]


def _values(override: Override) -> Iterable[Any]:
    return override.sweep_iterator() if override.is_discrete_sweep() else [override.value()]


def import_plugins(modules: object) -> None:
    if not isinstance(modules, list):
        raise CiteError(f"plugins must be a list, as in plugins=[{modules}].")
    for module in map(str, modules):
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise CiteError(f"plugins: cannot import {module}: {reason(error)}") from error


def store_defaults() -> None:
    """Offer each class as an option of its group, or as `base_NAME` to a preset of its name."""
    load_installed_plugins()
    store = partial(ConfigStore.instance().store, replace=True)
    common = TrainOptions.defaults() | {"dataset": Dataset.defaults()}
    store("base_train", {key: value for key, value in common.items() if value != "???"})
    own = {key: value for key, value in EvaluateOptions.defaults().items() if key not in common}
    store("base_evaluate", own)
    for group, registry in REGISTRIES.items():
        for name, kind in registry.classes.items():
            # The paper's encoders and the detector have their settings in other groups.
            has_own = registry is not FEATURES or group in kind.groups
            node = (kind.defaults() if has_own else {}) | {"name": name}
            if registry is DATASETS and node["root"] == "???":
                node["root"] = f"data/{name}"
            has_preset = files("cite.conf").joinpath(group, f"{name}.yaml").is_file()
            store(f"base_{name}" if has_preset else name, node, group)


def resolve(
    task: Task, composed: DictConfig, overrides: Sequence[str], given: Mapping[str, Any]
) -> Config:
    typed = [override.lstrip("+~").partition("=")[0] for override in overrides]
    config = Config({}, typed + list(dotted(given)))
    raw: Any = OmegaConf.to_container(composed)
    import_plugins(given.get("plugins", raw["plugins"]))
    # Only numbers are referred to by other settings. Text must not be read as a reference.
    raw = _merged(raw, _without_text(given))
    used = FEATURES.find(raw["features"]["name"]).groups if task == "train" else ()
    for group in ENCODER_REGISTRIES.keys() - used:
        raw[group] = _only(raw[group], group, config.typed)
        if not config.typed_in(group):
            del raw[group]
    for group in REGISTRIES.keys() & raw.keys() & set(typed) if "system" not in typed else ():
        _drop_presets_for_others(raw[group], REGISTRIES[group], config.typed)
    whole = OmegaConf.create(raw)
    try:
        values: Any = OmegaConf.to_container(whole, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        keys = ", ".join(sorted(OmegaConf.missing_keys(whole)))
        raise CiteError(f"Give a value for {keys}, as in {error.full_key}=PATH.") from error
    except OmegaConfBaseException as error:
        raise CiteError(f"{error.full_key}: {reason(error)}") from error
    return config._replace(values=_merged(values, given))


def _only(settings: dict[str, Any], group: str, typed: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if f"{group}.{key}" in typed}


def _drop_presets_for_others(
    settings: dict[str, Any], registry: Registry[Any], typed: Sequence[str]
) -> None:
    """A recipe's settings for its own component do not apply to one that the user chose."""
    if chosen := registry.classes.get(settings.get("name", "")):
        others = {key for kind in registry.classes.values() for key in kind.model_fields}
        for key in (
            others - chosen.model_fields.keys() - _only(settings, registry.group, typed).keys()
        ):
            settings.pop(key, None)


def _split_choices(settings: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """`model="reader"` and `model={"name": "reader"}` choose from a group; the rest are values."""
    chosen = []
    for group in filter(settings.__contains__, CHOICES):
        if not isinstance(settings[group], dict):
            settings[group] = {"name": settings[group]}
        if (name := settings[group].pop("name", None)) is not None:
            if not re.fullmatch(r"[\w./-]+", str(name)):
                raise CiteError(f"{group}={name!r} is not the name of an option.")
            chosen.append(f"{group}={name}")
        if not settings[group]:
            del settings[group]
    return chosen, settings


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run records its settings, so they must be data."""

    plain = {}
    for key, value in settings.items():
        try:
            given = fspath(value) if isinstance(value, PathLike) else value
            plain[key] = to_jsonable_python(given, fallback=lambda numpys: numpys.tolist())
        except (AttributeError, PydanticSerializationError) as error:
            raise CiteError(
                f"{key} may hold only text, paths, numbers, lists and dicts."
            ) from error
    return plain


def _without_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_text(inner) for key, inner in value.items()}
    return value if isinstance(value, int | float) else None


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


@contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except HydraException as error:
        said = re.sub(r"\tbase_\w+", "", str(error).partition("Config search path")[0])
        raise CiteError(" ".join(said.split())) from error
