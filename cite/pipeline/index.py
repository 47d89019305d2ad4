"""A data set's samples, parsed once and then read from disk one at a time."""

import json
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from filelock import FileLock

import cite.datasets
from cite.datasets import SPLITS, Dataset, Phrase, Sample
from cite.datasets.checks import checked_samples
from cite.errors import CiteError
from cite.pipeline.cache import Cache, read_entry
from cite.storage import (
    Tensors,
    digest,
    file_digest,
    pack_json,
    replacing,
    unpack_json,
    write_tensors,
)

# These choose among the samples, or say where the photos are; they do not change what is read.
NOT_IN_KEY = {"images", "skip_missing", "skip_unreadable", "train_photos", "train_fraction"}


@dataclass
class Samples:
    """One split: a line of JSON a photo, found through its offset."""

    path: Path
    spans: np.ndarray  # (photos, 4): a line's offset, length, number of phrases and member
    origins: tuple[str, ...] = ("",)  # the members' names
    restated: Callable[[Sample], Sample] | None = None  # changes each sample as it is read

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, position: int) -> Sample:
        start, length, *_ = self.spans[position].tolist()
        with self.path.open("rb") as file:
            file.seek(start)
            photo, name, size, phrases, *rest = json.loads(file.read(length))
        sample = Sample(photo, name, size and tuple(size), [Phrase(*row) for row in phrases], *rest)
        return self.restated(sample) if self.restated else sample

    def __iter__(self) -> Iterator[Sample]:
        return (self[position] for position in range(len(self)))

    @property
    def phrase_counts(self) -> np.ndarray:
        return self.spans[:, 2]

    def places_by_origin(self) -> dict[str, np.ndarray]:
        """Each member's photos, for those that have any here."""
        found = {name: np.flatnonzero(self.spans[:, 3] == n) for n, name in enumerate(self.origins)}
        return {name: places for name, places in found.items() if len(places)}

    def digest(self, fields: int | None = None) -> str:
        """Of all that the samples say, or of their first so many fields."""
        state = xxhash.xxh3_128()
        with self.path.open("rb") as file:
            for start, length, *_ in self.spans.tolist():
                file.seek(start)
                line = file.read(length)
                state.update(line if fields is None else _line(json.loads(line)[:fields]))
        return state.hexdigest()

    def select(self, chosen: np.ndarray) -> Samples:
        return replace(self, spans=self.spans[chosen])

    def restating(self, change: Callable[[Sample], Sample]) -> Samples:
        changed = replace(self, spans=self.spans.copy(), restated=change)
        changed.phrase_counts[:] = [len(sample.phrases) for sample in changed]
        return changed


@dataclass
class Index:
    splits: dict[str, Samples]
    notes: dict[str, int]  # what the reader left out or altered


def open_index(dataset: Dataset, cache: Cache) -> Index:
    settings = dataset.model_dump(mode="json", exclude=NOT_IN_KEY)
    fingerprint = _fingerprint(dataset)
    folder = cache.group("index", settings | {"root": str(dataset.root.absolute())})
    lines, table = folder / f"{fingerprint}.jsonl", folder / f"{fingerprint}.safetensors"
    with FileLock(folder / "lock"):
        entry = read_entry(table)
        if not (entry and lines.exists() and unpack_json(entry["lines"]) == file_digest(lines)):
            entry = _write_lines(dataset, lines)
            write_tensors(table, entry)
    origins = tuple(dataset.members())
    splits = {
        name: Samples(lines, entry[name].numpy(), origins) for name in SPLITS if name in entry
    }
    return Index(splits, unpack_json(entry["notes"]))


def _fingerprint(dataset: Dataset) -> str:
    """Changes with any annotation file, and with the code that reads them."""
    state = xxhash.xxh3_128(digest(dataset.source_digest(), list(dataset.members())).encode())
    for module in [Path(__file__), *sorted(Path(cite.datasets.__file__).parent.glob("*.py"))]:
        state.update(module.read_bytes())
    for path in dataset.sources():
        try:
            status = path.stat()
        except OSError as error:
            raise CiteError(f"Cannot read {path}: {error.strerror}.") from error
        state.update(
            f"{path.name}{status.st_size},{status.st_mtime_ns},{status.st_ctime_ns}".encode()
        )
    return state.hexdigest()


def _line(sample: tuple) -> bytes:
    return json.dumps(sample, separators=(",", ":")).encode() + b"\n"


def _write_lines(dataset: Dataset, path: Path) -> Tensors:
    spans = {split: array("q") for split in SPLITS}
    members = {origin: number for number, origin in enumerate(dataset.members())}
    dataset.take_notes()
    with ExitStack() as stack:
        file = stack.enter_context(stack.enter_context(replacing(path)).open("wb"))
        for split, sample in checked_samples(dataset):
            line = _line(sample)
            row = file.tell(), len(line), len(sample.phrases), members[sample.origin]
            spans[split].extend(row)
            file.write(line)
    entry = {split: torch.tensor(found).view(-1, 4) for split, found in spans.items() if found}
    return entry | {"notes": pack_json(dataset.take_notes()), "lines": pack_json(file_digest(path))}
