"""Everything that decides a training run, as plain validated values."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from cite.datasets import Dataset
from cite.features import FeatureSource
from cite.grounding.saved import Model, chosen_precisions
from cite.model import Architecture, Assignment
from cite.model.instances import InstanceHead
from cite.pipeline.cache import Cache, Storage
from cite.registry import Settings
from cite.runtime import Precision

LoggerName = Literal["csv", "tensorboard", "wandb"]

COSINE_EPOCHS, MOST_COSINE_EPOCHS = 5, 50
PATIENCE_EPOCHS, PATIENCE_STEPS = 5, 60
COSINE_STEPS = 120  # at least


class Sampling(Settings):
    positive_iou: float = Field(default=0.6, gt=0, le=1)
    negative_iou: float = Field(default=0.3, gt=0, le=1)
    fallback_iou: float = Field(default=0.4, gt=0, le=1)  # for a phrase with too few negatives
    negatives: PositiveInt = 2  # for each positive
    add_truth: bool = True  # annotated boxes join the train split's proposals

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if not self.negative_iou <= self.fallback_iou <= self.positive_iou:
            raise ValueError("negative_iou <= fallback_iou <= positive_iou must hold")
        return self


class Optimisation(Settings):
    # paper: Adam, then SGD at a tenth of the rate, each until `patience` epochs bring no gain.
    # cosine: AdamW, with the rate rising briefly and then falling to zero over all epochs.
    schedule: Literal["paper", "cosine"] = "paper"
    lr: PositiveFloat = 3e-4
    backbone_lr: float = Field(default=0.0, ge=0)  # above 0, the region backbone is fine-tuned
    batch_size: PositiveInt = 200  # phrases a device, on average: a batch holds whole photos
    # Validate and save a moving average of the weights over about this many epochs; 0 for none.
    average: float = Field(default=0.0, ge=0)
    patience: PositiveInt | None = None  # by default 5 epochs, or as many as make 60 steps
    min_gain: float = Field(default=0.0005, ge=0)

    def patience_for(self, batches: float) -> int:
        """On small data, a few epochs end before the network has begun to heed the phrase."""
        return self.patience or max(PATIENCE_EPOCHS, math.ceil(PATIENCE_STEPS / max(1, batches)))

    def epochs_for(self, batches: int) -> int:
        """The limit on epochs where the user gives none. A small data set needs more of them."""
        if self.schedule == "paper":
            return -1  # it stops by itself
        return min(max(COSINE_EPOCHS, math.ceil(COSINE_STEPS / batches)), MOST_COSINE_EPOCHS)


@dataclass
class Experiment:
    dataset: Dataset
    source: FeatureSource
    architecture: Architecture
    assignment: Assignment
    sampling: Sampling | None  # for a network that trains on pairs
    optimisation: Optimisation
    parent: Model | None  # the model to start from, whose source is that above
    baseline: FeatureSource | None  # the detector to compare with
    cache: Cache
    storage: Storage
    device: torch.device
    precision: Precision
    logger: LoggerName
    trainer: dict[str, Any]  # further arguments for Lightning's Trainer
    seed: int
    workers: int | None = None
    devices: int | list[int] = 1  # of each node
    cluster: Any = None  # Lightning's view of the launcher, in a run of several processes
    by_earlier_release: bool = False  # whether it continues a run that 0.6 or earlier began

    def chosen_precisions(self) -> dict[str, str]:
        return chosen_precisions(self.source, self.precision, self.device)

    @property
    def head(self) -> InstanceHead | None:
        """The architecture, if it trains on classes."""
        return self.architecture if isinstance(self.architecture, InstanceHead) else None

    @property
    def devices_a_node(self) -> int:
        return len(self.devices) if isinstance(self.devices, list) else self.devices
