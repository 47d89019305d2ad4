"""Batches of whole photos, shuffled and sampled afresh each epoch."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Sampler

from cite import ranks
from cite.errors import CiteError
from cite.model import Pairs, Queries
from cite.pipeline.batches import MAX_PHOTOS, FeatureSplit
from cite.training.resident import ResidentFeatures, room_on
from cite.training.sampling import sample_pairs
from cite.training.settings import Experiment, Sampling

MAX_WORKERS = 12

Plan = tuple[list[int], int]  # a batch's photos, and the seed for its negatives


class EpochPlans(Sampler[Plan]):
    """An epoch's batches depend on the seed and the epoch's number alone.

    Each photo is in one batch, and every rank gets as many batches.
    """

    def __init__(self, photos: int, batches: int, seed: int) -> None:
        if photos < ranks.count():
            raise CiteError(f"{ranks.count()} processes cannot share {photos} train photos.")
        self.photos = photos
        self.steps = min(math.ceil(batches / ranks.count()), photos // ranks.count())
        self.ranks, self.rank = ranks.count(), ranks.own()
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Plan]:
        chance = np.random.default_rng([self.seed, self.epoch])
        batches = np.array_split(chance.permutation(self.photos), self.steps * self.ranks)
        plans = [(places.tolist(), int(chance.integers(1 << 62))) for places in batches]
        yield from plans[self.rank :: self.ranks]


@dataclass
class Batches(Dataset[Pairs | Queries | None]):
    split: FeatureSplit
    sampling: Sampling | None = None  # without it, a batch is whole queries

    def __getitem__(self, plan: Plan) -> Pairs | Queries | None:
        places, seed = plan
        if not places:
            return None
        queries = self.split.queries(places)
        if self.sampling is None:
            return queries
        return sample_pairs(queries, self.sampling, torch.Generator().manual_seed(seed))


class GroundingData(LightningDataModule):
    def __init__(self, train: FeatureSplit, val: FeatureSplit, experiment: Experiment) -> None:
        super().__init__()
        sampling = None if experiment.architecture.needs_detector else experiment.sampling
        optimisation, device = experiment.optimisation, experiment.device
        self.resident = None
        if sampling and not optimisation.backbone_lr and experiment.storage != "none":
            self.resident = ResidentFeatures.if_they_fit(train, device, room_on(device))
        self.train = Batches(self.resident.split if self.resident else train, sampling)
        self.val = Batches(val)
        # A GPU outruns one process's sampling. Workers must not need the GPU's encoders.
        stored = experiment.storage != "none" and train.phrases.is_complete()
        self.workers = 0
        if device.type == "cuda" and stored and hasattr(os, "sched_getaffinity"):
            cores = len(os.sched_getaffinity(0)) // experiment.devices_a_node
            self.workers = max(0, min(MAX_WORKERS, cores - 1))
        most_photos = math.inf if sampling and not optimisation.backbone_lr else MAX_PHOTOS
        batches = train.batch_count(optimisation.batch_size, most_photos)
        self.plans = EpochPlans(len(train), batches, experiment.seed)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(
            self.train,
            batch_size=None,
            sampler=self.plans,
            num_workers=self.workers,
            pin_memory=bool(self.workers),
        )

    def val_dataloader(self) -> DataLoader:
        # A rank with no photos still needs a batch, or Lightning would skip its hooks.
        batches = ranks.share(list(self.val.split.scoring_batches())) or [[]]
        return DataLoader(self.val, batch_size=None, sampler=[(places, 0) for places in batches])

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self.resident.fill(batch) if self.resident and isinstance(batch, Pairs) else batch
