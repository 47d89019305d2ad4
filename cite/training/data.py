"""Batches of whole photos, shuffled and sampled afresh each epoch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Sampler
from torch.utils.data import Dataset as Indexed

from cite import ranks
from cite.datasets import Dataset
from cite.errors import CiteError
from cite.model import Pairs, Queries
from cite.pipeline.batches import DETAILED_PHOTOS, MAX_PHOTOS, FeatureSplit, batch_count
from cite.pipeline.index import Samples
from cite.runtime import NeedsMainProcess
from cite.training.checkpoints import TrainingData
from cite.training.lessons import Lessons
from cite.training.resident import ResidentFeatures, room_on
from cite.training.sampling import sample_pairs
from cite.training.settings import Experiment, Sampling
from cite.training.workers import ByValue, Undone, count_workers

# An epoch of the instance head repeats few photos up to so many: its refiner needs the steps.
EPOCH_PHOTOS, MOST_REPEATS = 280, 25

Plan = tuple[list[int], int]  # a batch's photos, and the seed for its negatives


class Share(NamedTuple):
    """What an epoch takes from one data set."""

    places: np.ndarray  # all its train photos
    photos: int  # with repeats
    phrases: float  # on average

    def draw(self, chance: np.random.Generator) -> np.ndarray:
        rounds, rest = divmod(self.photos, len(self.places))
        further = chance.choice(self.places, rest, replace=False) if rest else self.places[:0]
        return np.concatenate([np.tile(self.places, rounds), further])


def epoch_shares(dataset: Dataset, train: Samples) -> list[Share]:
    shares = []
    for origin, places in train.places_by_origin().items():
        photos = max(1, round(dataset.members()[origin].weight * len(places)))
        phrases = int(train.phrase_counts[places].sum()) * photos / len(places)
        shares.append(Share(places, photos, phrases))
    return shares


class EpochPlans(Sampler[Plan]):
    """An epoch's batches depend on the seed and the epoch's number alone.

    Each photo that is drawn is in one batch, and every rank gets as many batches.
    """

    def __init__(self, shares: Sequence[Share], batches: int, seed: int) -> None:
        photos = sum(share.photos for share in shares)
        if photos < ranks.count():
            raise CiteError(f"{ranks.count()} processes cannot share {photos} train photos.")
        self.shares = shares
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
        drawn = np.concatenate([share.draw(chance) for share in self.shares])
        batches = np.array_split(chance.permutation(drawn), self.steps * self.ranks)
        plans = [(places.tolist(), int(chance.integers(1 << 62))) for places in batches]
        yield from plans[self.rank :: self.ranks]


@dataclass
class Batches(Indexed[Pairs | Queries | Undone | None]):
    split: FeatureSplit
    sampling: Sampling | None = None  # without it, a batch is whole queries
    lessons: Lessons | None = None

    def __getitem__(self, plan: Plan) -> Pairs | Queries | Undone | None:
        try:
            return self._build(*plan) if plan[0] else None
        except NeedsMainProcess:
            return Undone(plan)

    def _build(self, places: list[int], seed: int) -> Pairs | Queries:
        if self.lessons:
            return self.lessons.queries(self.split, places, seed)
        queries = self.split.queries(places)
        if self.sampling is None:
            return queries
        return sample_pairs(queries, self.sampling, torch.Generator().manual_seed(seed))


class GroundingData(LightningDataModule):
    def __init__(
        self,
        train: FeatureSplit,
        val: FeatureSplit,
        experiment: Experiment,
        lessons: Lessons | None = None,
    ) -> None:
        super().__init__()
        sampling = experiment.sampling
        optimisation, device = experiment.optimisation, experiment.device
        self.resident = None
        if sampling and not optimisation.backbone_lr and experiment.storage != "none":
            self.resident = ResidentFeatures.if_they_fit(train, device, room_on(device))
        self.train = Batches(self.resident.split if self.resident else train, sampling, lessons)
        self.val = Batches(val)
        self.identity = TrainingData(train.photos, val.photos)
        is_stored = experiment.storage != "none" and train.phrases.complete
        self.workers = count_workers(experiment, is_stored)
        self.pins = device.type == "cuda" and self.workers > 0
        most_photos = math.inf if sampling and not optimisation.backbone_lr else MAX_PHOTOS
        shares = epoch_shares(experiment.dataset, train.photos.samples)
        photos, phrases = sum(s.photos for s in shares), sum(s.phrases for s in shares)
        if lessons:  # about so many are generated
            phrases += lessons.settings.expressions * photos
        batches = batch_count(photos, phrases, optimisation.batch_size, most_photos)
        if head := experiment.head:
            repeats = min(max(1, EPOCH_PHOTOS / photos), MOST_REPEATS)
            shares = [share._replace(photos=round(repeats * share.photos)) for share in shares]
            batches = math.ceil(sum(share.photos for share in shares) / head.photos)
        self.val_photos = DETAILED_PHOTOS if head else MAX_PHOTOS
        self.plans = EpochPlans(shares, batches, experiment.seed)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(
            self.train,
            batch_size=None,
            sampler=self.plans,
            num_workers=self.workers,
            collate_fn=ByValue if self.workers else None,
            pin_memory=self.pins,
            # Any other way would copy the memory-mapped phrases into each worker.
            multiprocessing_context="fork" if self.workers else None,
        )

    def val_dataloader(self) -> DataLoader:
        # A rank with no photos still needs a batch, or Lightning would skip its hooks.
        batches = ranks.share(list(self.val.split.scoring_batches(self.val_photos))) or [[]]
        return DataLoader(self.val, batch_size=None, sampler=[(places, 0) for places in batches])

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self.train[batch.plan] if isinstance(batch, Undone) else batch

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self.resident.fill(batch) if self.resident and isinstance(batch, Pairs) else batch
