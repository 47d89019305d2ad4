"""Each photo's regions: from the cache, or computed and put there."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from cite.boxes import clip, extent
from cite.datasets import Sample
from cite.errors import DamagedFileError
from cite.features import Can, FeatureSource
from cite.images import read_photo
from cite.pipeline.cache import Cache, Storage, entry_path, pack_regions, read_entry, unpack_regions
from cite.pipeline.detail import encode_detail, prepare_detail, with_detail
from cite.pipeline.lazy_photo import LazyPhoto
from cite.regions import Regions
from cite.runtime import require_main_process
from cite.storage import Tensors, digest, read_tensors, tensors_digest, write_tensors
from cite.tiles import NO_DETAIL, Detail


class Request(NamedTuple):
    sample: Sample
    path: Path
    digest: str  # of the photo's file
    with_truth: bool  # add the annotated boxes to the proposals: for training only


def live_regions(source: FeatureSource, photo: LazyPhoto, storage: Storage) -> Regions:
    """Without the cache, but rounded as the features that the model was trained on."""
    return unpack_regions(pack_regions(source.encode_photo(photo.read(), photo.name), storage))


def open_store(
    source: FeatureSource, cache: Cache, storage: Storage, detail: Detail = NO_DETAIL
) -> RegionStore:
    if detail != NO_DETAIL:
        return DetailStore(source, cache, storage, detail)
    return (BoxStore if Can.ENCODE_BOXES in source.can else RegionStore)(source, cache, storage)


@dataclass
class RegionStore:
    """Keeps one entry for each photo."""

    source: FeatureSource
    cache: Cache
    storage: Storage

    @cached_property
    def settings(self) -> dict[str, object]:
        return self.source.cache_key("regions") | {"storage": self.storage}

    @cached_property
    def group(self) -> Path:
        return self.cache.group("regions", self.settings)

    def prepare(self) -> None:
        self.source.prepare()

    def of_photo(self, photo: LazyPhoto) -> Regions:
        """For a photo outside any data set."""
        if photo.digest is None:
            return self._live(photo)
        request = Request(Sample(photo.name, "", None, []), Path(), photo.digest, False)
        entries = self._look_up(request, verify=True) or self.compute(request, photo=photo.read())
        return self._unpack(entries)

    def _live(self, photo: LazyPhoto) -> Regions:
        return live_regions(self.source, photo, self.storage)

    def get(self, request: Request) -> Regions:
        """The regions in the annotated size, for a request that `has` or `compute` has seen."""
        if not (entries := self._look_up(request, verify=False)):
            require_main_process()
        regions = self._unpack(entries or self.compute(request))
        return regions.resized(request.sample.size or regions.size)

    def _unpack(self, entries: list[Tensors]) -> Regions:
        return reduce(Regions.joined, map(unpack_regions, entries))

    def has(self, request: Request) -> bool:
        return self._look_up(request, verify=True) is not None

    def compute(
        self, request: Request, write: bool = True, photo: Image.Image | None = None
    ) -> list[Tensors]:
        """The entries for the proposals and, if asked for, the annotated boxes."""
        write = write and self.storage != "none"
        entries = self._encode(request, photo or read_photo(request.path), write)
        packed = {path: pack_regions(regions, self.storage) for path, regions in entries.items()}
        for path, entry in packed.items() if write else ():
            write_tensors(path, entry)
        return list(packed.values())

    def _look_up(self, request: Request, verify: bool) -> list[Tensors] | None:
        if self.storage != "none":
            with suppress(DamagedFileError):
                return self._read(request, verify)
        return None

    def _encode(self, request: Request, photo: Image.Image, write: bool) -> dict[Path, Regions]:
        regions = self.source.encode_photo(photo, request.sample.id)
        return {entry_path(self.group, request.digest): regions}

    def _read(self, request: Request, verify: bool) -> list[Tensors]:
        return [read_tensors(entry_path(self.group, request.digest), verify)]


@dataclass
class DetailStore(RegionStore):
    """Keeps a photo's detail in a second entry, so that every model shares the first."""

    detail: Detail

    @cached_property
    def detail_group(self) -> Path:
        second = self.detail.encoder and self.source.second_encoder(self.detail.encoder).identity()
        key = self.detail.model_dump() | {"encoder": second}
        return self.cache.group("detail", self.settings | key)

    def prepare(self) -> None:
        prepare_detail(self.source, self.detail)

    def compute(
        self, request: Request, write: bool = True, photo: Image.Image | None = None
    ) -> list[Tensors]:
        photo = photo or read_photo(request.path)
        kept = self.storage != "none"
        whole = read_entry(entry_path(self.group, request.digest)) if kept else None
        whole = whole or super().compute(request, write, photo)[0]
        entry = encode_detail(self.source, photo, unpack_regions(whole), self.detail, self.storage)
        if write and kept:
            write_tensors(entry_path(self.detail_group, request.digest), entry)
        return [whole, entry]

    def _live(self, photo: LazyPhoto) -> Regions:
        whole = super()._live(photo)
        entry = encode_detail(self.source, photo.read(), whole, self.detail, self.storage)
        return with_detail(whole, entry)

    def _read(self, request: Request, verify: bool) -> list[Tensors]:
        path = entry_path(self.detail_group, request.digest)
        return [*super()._read(request, verify), read_tensors(path, verify)]

    def _unpack(self, entries: list[Tensors]) -> Regions:
        return with_detail(unpack_regions(entries[0]), entries[1])


class BoxStore(RegionStore):
    """For a source that encodes given boxes. Of its three kinds of entry, only one knows labels.

    proposals: by photo and proposer.
    regions:   by photo, boxes and region encoder.
    truth:     as regions, for the annotated boxes, in a folder of their own.
    """

    @cached_property
    def truth_group(self) -> Path:
        return self.cache.group("truth", self.settings)

    @cached_property
    def proposal_groups(self) -> list[Path]:
        """Its own, then those with more boxes from the same proposer, whose first rows serve."""
        own = self.source.cache_key("proposals")
        # With uint8, a row's rounding depends on the photo's other rows.
        nested = self.source.proposer.nested and self.storage == "float16"
        larger = [
            other
            for _, other in (self.cache.notes("proposals") if nested else ())
            if other | {"count": own["count"]} == own and other["count"] > own["count"]
        ]
        return [self.cache.group("proposals", settings) for settings in (own, *larger)]

    def _encode(self, request: Request, photo: Image.Image, write: bool) -> dict[Path, Regions]:
        path = self._proposals_path(request, self.proposal_groups[0])
        proposals = None if self.storage == "none" else read_entry(path)
        if not proposals:
            found = self.source.proposer.propose(photo, request.sample.id)
            proposals = pack_regions(found, "float16")
            if write:
                write_tensors(path, proposals)
        boxes = self._boxes(request, unpack_regions(proposals))
        # One call, so one convolutional pass.
        features = self.source.encode_boxes(photo, torch.cat(list(boxes.values())))
        rows = features.split([len(part) for part in boxes.values()])
        return {
            path: Regions(part, values, photo.size)
            for (path, part), values in zip(boxes.items(), rows, strict=True)
        }

    def _read(self, request: Request, verify: bool) -> list[Tensors]:
        for number, group in enumerate(self.proposal_groups):
            with suppress(DamagedFileError):
                found = unpack_regions(read_tensors(self._proposals_path(request, group), verify))
                first, *truth = (read_tensors(path, verify) for path in self._boxes(request, found))
                if number:
                    count = self.source.proposer.model_dump()["count"]
                    first |= {name: first[name][:count] for name in ("boxes", "features")}
                return [first, *truth]
        raise DamagedFileError(f"The cache lacks {request.path}.")

    def _proposals_path(self, request: Request, group: Path) -> Path:
        other_input = self.source.proposer.other_input(request.sample.id)
        return entry_path(group, digest(request.digest, other_input))

    def _boxes(self, request: Request, proposals: Regions) -> dict[Path, Tensor]:
        """The boxes to encode, by the entry that holds their features."""
        parts = {self.group: proposals.boxes}
        if request.with_truth:
            parts[self.truth_group] = _annotated_boxes(request.sample, proposals.size)
        return {
            entry_path(group, digest(request.digest, tensors_digest({"": boxes}))): boxes
            for group, boxes in parts.items()
        }


def _annotated_boxes(sample: Sample, size: tuple[int, int]) -> Tensor:
    """The distinct targets, in pixels of the photo's file."""
    distinct = sorted({tuple(box) for phrase in sample.phrases for box in phrase.targets})
    boxes = torch.tensor(distinct, dtype=torch.float32).view(-1, 4)
    if sample.size and sample.size != size:
        boxes = boxes / extent(sample.size, boxes) * extent(size, boxes)
    return clip(boxes, size)
