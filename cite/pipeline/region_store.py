"""Each photo's regions: from the cache, or computed and put there."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from cite.boxes import clip, extent
from cite.datasets import Sample
from cite.errors import DamagedFileError
from cite.features import Encoders
from cite.images import read_photo
from cite.pipeline.cache import Cache, Storage, entry_path, pack_regions, read_entry, unpack_regions
from cite.pipeline.lazy_photo import LazyPhoto
from cite.regions import Regions
from cite.storage import Tensors, digest, read_tensors, tensors_digest, write_tensors


class Request(NamedTuple):
    sample: Sample
    path: Path
    digest: str  # of the photo's file
    with_truth: bool  # add the annotated boxes to the proposals: for training only


@dataclass
class RegionStore:
    """Keeps three kinds of entry, so that nothing but `truth` depends on labels.

    proposals: by photo and proposer.
    regions:   by photo, boxes and region encoder (for a detector, by photo and detector).
    truth:     as regions, for the annotated boxes, in a folder of their own.
    """

    encoders: Encoders
    cache: Cache
    storage: Storage

    @cached_property
    def groups(self) -> dict[str, Path]:
        proposer, regions = self.encoders.proposer, self.encoders.regions
        settings = (regions or proposer).identity() | {"storage": self.storage}
        kinds = {"regions": settings}
        if regions:
            kinds |= {"proposals": proposer.identity(), "truth": settings}
        return {kind: self.cache.group(kind, settings) for kind, settings in kinds.items()}

    @cached_property
    def larger_proposals(self) -> list[Path]:
        """Groups with more boxes from the same proposer. Their first rows serve as well."""
        # With uint8, a row's rounding depends on the photo's other rows.
        if not self.encoders.proposer.nested or self.storage != "float16":
            return []
        own = self.encoders.proposer.identity()
        return [
            self.cache.group("proposals", other)
            for _, other in self.cache.notes("proposals")
            if other | {"count": own["count"]} == own and other["count"] > own["count"]
        ]

    def of_photo(self, photo: LazyPhoto) -> Regions:
        """For a photo outside any data set."""
        if photo.digest is None:
            return self.encoders.encode_photo(photo.read(), photo.name)
        request = Request(Sample(photo.name, "", None, []), Path(), photo.digest, False)
        entries = self._look_up(request, verify=True) or self.compute(request, photo=photo.read())
        return unpack_regions(entries[0])

    def get(self, request: Request) -> Regions:
        """The regions in the annotated size, for a request that `has` or `compute` has seen."""
        entries = self._look_up(request, verify=False) or self.compute(request)
        regions = unpack_regions(entries[0])
        for truth in entries[1:]:
            regions = regions.joined(unpack_regions(truth))
        return regions.resized(request.sample.size or regions.size)

    def has(self, request: Request) -> bool:
        return self._look_up(request, verify=True) is not None

    def compute(
        self, request: Request, write: bool = True, photo: Image.Image | None = None
    ) -> list[Tensors]:
        """The entries for the proposals and, if asked for, the annotated boxes."""
        photo = photo or read_photo(request.path)
        proposals = None
        if self.encoders.regions and self.storage != "none":
            proposals = read_entry(self._proposals_path(request))
        found = (
            unpack_regions(proposals)
            if proposals
            else self.encoders.proposer.propose(photo, request.sample.id)
        )

        entries: dict[Path, Regions] = {}
        if self.encoders.regions is None:
            entries[self._path("regions", request)] = found
        else:
            if write and not proposals and self.storage != "none":
                write_tensors(self._proposals_path(request), pack_regions(found, "float16"))
            boxes = {"regions": found.boxes}
            if request.with_truth:
                boxes["truth"] = _annotated_boxes(request.sample, photo.size)
            # One call, so one convolutional pass.
            features = self.encoders.encode_boxes(photo, torch.cat(list(boxes.values())))
            rows = features.split([len(part) for part in boxes.values()])
            for (kind, part), values in zip(boxes.items(), rows, strict=True):
                entries[self._path(kind, request, part)] = Regions(part, values, photo.size)

        packed = {path: pack_regions(regions, self.storage) for path, regions in entries.items()}
        if write and self.storage != "none":
            for path, entry in packed.items():
                write_tensors(path, entry)
        return list(packed.values())

    def _look_up(self, request: Request, verify: bool) -> list[Tensors] | None:
        if self.storage == "none":
            return None
        with suppress(DamagedFileError):
            return self._read(request, verify)
        for group in self.larger_proposals:
            with suppress(DamagedFileError):
                first, *truth = self._read(request, verify, group)
                count = self.encoders.proposer.model_dump()["count"]
                return [
                    first | {name: first[name][:count] for name in ("boxes", "features")},
                    *truth,
                ]
        return None

    def _read(self, request: Request, verify: bool, group: Path | None = None) -> list[Tensors]:
        if self.encoders.regions is None:
            return [read_tensors(self._path("regions", request), verify)]
        proposals = unpack_regions(read_tensors(self._proposals_path(request, group), verify))
        paths = [self._path("regions", request, proposals.boxes)]
        if request.with_truth:
            boxes = _annotated_boxes(request.sample, proposals.size)
            paths.append(self._path("truth", request, boxes))
        return [read_tensors(path, verify) for path in paths]

    def _proposals_path(self, request: Request, group: Path | None = None) -> Path:
        key = digest(request.digest, self.encoders.proposer.other_input(request.sample.id))
        return entry_path(group or self.groups["proposals"], key)

    def _path(self, kind: str, request: Request, boxes: Tensor | None = None) -> Path:
        key = (
            request.digest if boxes is None else digest(request.digest, tensors_digest({"": boxes}))
        )
        return entry_path(self.groups[kind], key)


def _annotated_boxes(sample: Sample, size: tuple[int, int]) -> Tensor:
    """The distinct targets, in pixels of the photo's file."""
    distinct = sorted({tuple(box) for phrase in sample.phrases for box in phrase.targets})
    boxes = torch.tensor(distinct, dtype=torch.float32).view(-1, 4)
    if sample.size and sample.size != size:
        boxes = boxes / extent(sample.size, boxes) * extent(size, boxes)
    return clip(boxes, size)
