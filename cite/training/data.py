"""Batches of whole photos, shuffled and sampled afresh each epoch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Sampler

from cite.model import Pairs, Queries
from cite.pipeline.batches import MAX_PHOTOS, FeatureSplit
from cite.training.sampling import sample_pairs
from cite.training.settings import Sampling

Plan = tuple[list[int], int]  # a batch's photos, and the seed for its negatives


class EpochPlans(Sampler[Plan]):
    """An epoch's batches depend on the seed and the epoch's number alone."""

    def __init__(self, photos: int, batches: int, seed: int) -> None:
        self.photos = photos
        self.batches = batches
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[Plan]:
        chance = np.random.default_rng([self.seed, self.epoch])
        for places in np.array_split(chance.permutation(self.photos), self.batches):
            yield places.tolist(), int(chance.integers(1 << 62))


@dataclass
class Batches(Dataset[Pairs | Queries]):
    split: FeatureSplit
    sampling: Sampling | None = None  # without it, a batch is whole queries

    def __getitem__(self, plan: Plan) -> Pairs | Queries:
        places, seed = plan
        queries = self.split.queries(places)
        if self.sampling is None:
            return queries
        return sample_pairs(queries, self.sampling, torch.Generator().manual_seed(seed))


class GroundingData(LightningDataModule):
    def __init__(
        self,
        train: FeatureSplit,
        val: FeatureSplit,
        sampling: Sampling | None,
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__()
        self.train = Batches(train, sampling)
        self.val = Batches(val)
        batches = train.batch_count(batch_size, math.inf if sampling else MAX_PHOTOS)
        self.plans = EpochPlans(len(train), batches, seed)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, batch_size=None, sampler=self.plans)

    def val_dataloader(self) -> DataLoader:
        plans = [(places, 0) for places in self.val.split.scoring_batches()]
        return DataLoader(self.val, batch_size=None, sampler=plans)
