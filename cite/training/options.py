"""The settings of a training run or an evaluation that belong to no component."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from cite import ranks
from cite.errors import CiteError
from cite.features import FeatureSource
from cite.features.detector import Detector
from cite.features.edge_boxes import EdgeBoxes
from cite.model.similarity import Similarity
from cite.pipeline.cache import Storage
from cite.registry import Settings
from cite.runtime import Precision, Runtime, choose_device
from cite.training.settings import LoggerName, Optimisation, Sampling


class TrainerOptions(Settings):
    """Any other option of Lightning's Trainer is passed on too."""

    model_config = ConfigDict(extra="allow")

    accelerator: str = "auto"
    # Several, or a list of GPUs. torchrun and srun set it themselves.
    devices: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] = 1
    precision: Precision = "auto"
    max_epochs: int | None = None  # left to the schedule
    max_steps: int = -1
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    gradient_clip_val: float | None = None

    @field_validator("precision", mode="before")
    @classmethod
    def _accept_short_names(cls, name: object) -> object:
        return {"32": "32-true", "bf16": "bf16-mixed"}.get(str(name), name)

    def device(self) -> torch.device:
        device = choose_device(self.accelerator)
        if not isinstance(self.devices, list):
            return device
        if device.type != "cuda":
            raise CiteError("A list in trainer.devices names GPUs. For the CPU, give a number.")
        return device if ranks.count() > 1 else choose_device(f"cuda:{self.devices[0]}")

    def for_lightning(self) -> dict[str, Any]:
        return self.model_dump(exclude={"accelerator", "devices", "precision"})


class Paper(Settings):
    """What the paper sets for each data set. Other settings refer to these, Flickr30K's."""

    K: Any = Similarity().K
    boxes: Any = EdgeBoxes().count
    spatial: Any = Similarity().spatial
    batch_size: Any = Optimisation().batch_size
    lr: Any = Optimisation().lr
    published_lr: Any = 5e-5
    l1: Any = Similarity().l1


class CommonOptions(Settings):
    # A sweep makes a folder for each job inside it.
    run_dir: str = "runs/${now:%Y-%m-%d_%H-%M-%S_%f}"
    cache_dir: Path | None = None  # $CITE_CACHE, or else the user's cache folder
    cache_storage: Storage = "float16"  # uint8 halves the size; none encodes photos every time
    seed: int = Field(default=0, ge=0, lt=1 << 32)
    plugins: list[str] = Field(default=[])  # modules that register your own components
    dataset: dict[str, Any]
    detector: dict[str, Any] = Field(default=Detector().model_dump(exclude={"name", "padding"}))
    detector_baseline: bool = True  # score the untrained detector beside a model without one
    trainer: TrainerOptions = TrainerOptions()

    def baseline(self, runtime: Runtime) -> FeatureSource | None:
        detector = Detector.from_groups("detector", {"detector": self.detector})
        return detector.place(runtime) if self.detector_baseline else None


class TrainOptions(CommonOptions):
    init_from: str | None = None  # a saved model to fine-tune
    logger: LoggerName = "csv"  # tensorboard or wandb, besides the CSV log
    # Processes that build batches. By default none on a CPU, and up to 12 for a GPU.
    workers: int | None = Field(default=None, ge=0, le=256)
    paper: Paper = Paper()
    sampling: Sampling = Sampling()
    optim: Optimisation = Optimisation()
    features: dict[str, Any]
    model: dict[str, Any]
    assign: dict[str, Any]


class EvaluateOptions(CommonOptions):
    checkpoint: str  # a model folder, a run folder, a hub id or "bundled"
    split: Literal["train", "val", "test"] = "test"
    proposals_folder: Path | None = None  # for proposals=files, if they are elsewhere now
