"""Keep the train split's region features on the GPU, so that a batch sends only row numbers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cite.model import Pairs
from cite.pipeline.batches import FeatureSplit
from cite.regions import Regions

SHARE_OF_FREE_MEMORY = 0.7  # the rest is for the network


def room_on(device: torch.device) -> int:
    """Bytes for features. On a CPU they stay memory-mapped."""
    if device.type != "cuda":
        return 0
    return int(SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0])


@dataclass
class ResidentFeatures:
    table: Tensor  # (all regions, D)
    split: FeatureSplit  # whose regions have their row of the table in place of features

    @classmethod
    def if_they_fit(
        cls, split: FeatureSplit, device: torch.device, room: int
    ) -> ResidentFeatures | None:
        numbered: list[Regions] = []
        rows = 0
        for place in range(len(split)):
            regions = split.regions(place)
            start, rows = rows, rows + len(regions.boxes)
            if rows * regions.features[0].nbytes > room:
                return None
            numbers = torch.arange(start, rows)[:, None]
            numbered.append(Regions(regions.boxes.clone(), numbers, regions.size))
        table = regions.features.new_empty(rows, regions.features.shape[1], device=device)
        for place, part in enumerate(table.split([len(photo.boxes) for photo in numbered])):
            part.copy_(split.regions(place).features)
        return cls(table, replace(split, regions=numbered.__getitem__))

    def fill(self, batch: Pairs) -> Pairs:
        return replace(batch, regions=self.table.index_select(0, batch.regions[:, 0]))
