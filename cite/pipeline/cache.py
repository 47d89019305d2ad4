"""The cache folder: `<kind>/<settings key>/...`, each group with a note of what it holds."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from filelock import FileLock, Timeout

from cite.compiled import ABOUT, GRAPHS, cache_folder
from cite.errors import CiteError, DamagedFileError, in_bytes
from cite.regions import Regions, two_bytes
from cite.runtime import Runtime
from cite.storage import Tensors, digest, read_tensors, write_json

Storage = Literal["float16", "uint8", "none"]

JOBS = "jobs"  # with a lock for each that is running
SPARE_BYTES = 200_000_000  # left free for logs and the saved model


class Group(NamedTuple):
    folder: Path
    kind: str
    settings: dict[str, Any]
    files: int
    bytes: int
    last_used: float

    @property
    def key(self) -> str:
        return self.folder.name[:8]

    def remove(self) -> None:
        shutil.rmtree(self.folder)


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = cache_folder(folder)

    def group(self, kind: str, settings: dict[str, Any]) -> Path:
        """The folder for all that these settings produce. The note's date is its last use."""
        folder = self.folder / kind / digest(settings)
        write_json(folder / ABOUT, settings)
        return folder

    def runtime(self, device: torch.device) -> Runtime:
        """For encoders on this device, whose compiled graphs are kept here."""
        return Runtime(device, partial(self.group, GRAPHS), torch.get_num_threads())

    def notes(self, kind: str = "*") -> Iterator[tuple[Path, dict[str, Any]]]:
        """Only of folders that `group` made, so that pruning touches nothing else."""
        for note in sorted(self.folder.glob(f"{kind}/{'[0-9a-f]' * 32}/{ABOUT}")):
            try:
                yield note, json.loads(note.read_bytes())
            except ValueError:
                yield note, {}

    def groups(self) -> list[Group]:
        found = []
        for note, settings in self.notes():
            folder = note.parent
            sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
            found.append(
                Group(
                    folder,
                    folder.parent.name,
                    settings,
                    len(sizes),
                    sum(sizes),
                    note.stat().st_mtime,
                )
            )
        return found

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For a job that could not go on if its files were pruned."""
        lock = FileLock(path := self.folder / JOBS / f"{uuid.uuid4().hex}.lock")
        try:
            lock.acquire()
        except OSError as error:
            raise CiteError(
                f"Cannot write to cache_dir={self.folder}: {error.strerror}."
            ) from error
        try:
            yield
        finally:
            lock.release()
            path.unlink(missing_ok=True)

    def require_idle(self) -> None:
        for path in self.folder.glob(f"{JOBS}/{'[0-9a-f]' * 32}.lock"):
            try:
                with FileLock(path, timeout=0):  # so its job was killed
                    pass
            except Timeout:
                raise CiteError(f"A run is using {self.folder}. Prune once it has ended.") from None
            path.unlink(missing_ok=True)

    def require_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.folder).free
        if needed + SPARE_BYTES > free:
            raise CiteError(
                f"The features need {in_bytes(needed)}, and the run {in_bytes(SPARE_BYTES)} more, "
                f"but {self.folder} has {in_bytes(free)} free. Set cache_dir to a larger disk, "
                "or use cache_storage=uint8 (half the size) or none."
            )


def entry_path(group: Path, key: str) -> Path:
    return group / key[:2] / f"{key}.safetensors"


def read_entry(path: Path) -> Tensors | None:
    """An entry's verified contents, or None if it has to be computed (again)."""
    try:
        return read_tensors(path)
    except DamagedFileError:
        return None


def pack_regions(regions: Regions, storage: Storage) -> Tensors:
    entry = {"boxes": regions.boxes.float().cpu(), "size": torch.tensor(regions.size)}
    features = two_bytes(regions.features)
    if storage != "uint8" or not features.numel():
        return entry | {"features": features}
    # A range for each column, since a detector's columns differ widely in scale.
    low, high = features.aminmax(dim=0)
    steps = (features.float() - low) / _step(low, high)
    return entry | {"levels": steps.round().to(torch.uint8), "low": low, "high": high}


def unpack_regions(entry: Tensors) -> Regions:
    width, height = entry["size"].tolist()
    if "features" in entry:
        return Regions(entry["boxes"], entry["features"], (width, height))
    features = entry["levels"] * _step(entry["low"], entry["high"]) + entry["low"]
    return Regions(entry["boxes"], features.half(), (width, height))


def _step(low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    return (high.float() - low).clamp_min(1e-12) / 255
