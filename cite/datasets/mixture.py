"""Several named data sets in one run."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from cite.datasets.base import DATASETS, Dataset, Member, Sample, recognise
from cite.errors import CiteError
from cite.registry import Settings, parse
from cite.storage import digest

MAX_WEIGHT = 1000
EXAMPLE = "'dataset.parts={flickr:data/flickr30k,mine:{root:my_photos,weight:3}}'"


class Part(Settings):
    """A folder, or a data set's settings. Those that it leaves out are the mixture's."""

    model_config = ConfigDict(extra="allow")

    root: Path  # relative to the mixture's
    name: str | None = None  # its format; by default recognised
    weight: float = Field(default=1.0, gt=0, le=MAX_WEIGHT)  # times an epoch has each train photo

    @model_validator(mode="before")
    @classmethod
    def _accept_a_folder(cls, part: object) -> object:
        return {"root": part} if isinstance(part, str | Path) else part


@DATASETS.register("mixture")
class Mixture(Dataset):
    root: Path = Path()
    parts: dict[Annotated[str, StringConstraints(min_length=1)], Part] | None = None

    def members(self) -> dict[str, Member]:
        return self.built

    @cached_property
    def built(self) -> dict[str, Member]:
        if not self.parts:
            raise CiteError(f"dataset=mixture needs its parts, as in {EXAMPLE}.")
        return {origin: self._member(origin, part) for origin, part in self.parts.items()}

    def _member(self, origin: str, part: Part) -> Member:
        where, root = f"dataset.parts.{origin}", self.root / part.root.expanduser()
        name = part.name or recognise(root, f"{where}.name")
        shared: dict[str, Any] = self.model_dump(exclude={"parts"})
        settings = shared | (part.model_extra or {}) | {"name": name, "root": root}
        dataset = parse(DATASETS.find(name), settings, where)
        if not dataset.has_photos or "" not in dataset.members():
            raise CiteError(f"{where}: a mixture's part must be one data set with photos.")
        return Member(dataset, part.weight)

    @property
    def label(self) -> str:
        return f"The mixture of {', '.join(self.built)}"

    def source_digest(self) -> str:
        return digest([(d.source_digest(), d.root.absolute()) for d, _ in self.built.values()])

    def sources(self) -> Iterator[Path]:
        for dataset, _ in self.built.values():
            yield from dataset.sources()

    def read(self) -> Iterator[tuple[str, Sample]]:
        for origin, (dataset, _) in self.built.items():
            for split, sample in dataset.read():
                yield split, sample._replace(origin=origin)
            for what, count in dataset.take_notes().items():
                self.note(f"{what} ({origin})", count)

    def photo_path(self, sample: Sample) -> Path:
        return self.owner(sample).photo_path(sample)
