"""What train.py and evaluate.py share: reading Hydra's config into plain values."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ConfigDict, Field, field_validator

from cite.cli.console import command
from cite.errors import CiteError, reason
from cite.grounding.run_folder import claim
from cite.pipeline.cache import Storage
from cite.registry import Settings
from cite.runtime import Precision, choose_device


class TrainerOptions(Settings):
    """The options that evaluation needs too. All others go to Lightning as they are."""

    model_config = ConfigDict(extra="allow")

    accelerator: str = "auto"
    devices: int | list[int] = 1
    precision: Precision = "auto"

    @field_validator("precision", mode="before")
    @classmethod
    def _accept_short_names(cls, name: object) -> object:
        return {"32": "32-true", "bf16": "bf16-mixed"}.get(str(name), name)

    def device(self) -> torch.device:
        device = choose_device(self.accelerator)
        if isinstance(self.devices, list) and len(self.devices) == 1 and device.type == "cuda":
            return choose_device(f"cuda:{self.devices[0]}")
        if self.devices != 1 or (self.model_extra or {}).get("num_nodes", 1) != 1:
            raise CiteError("A run uses one device: set trainer.devices to 1, or to [N] for GPU N.")
        return device


class CommonOptions(Settings):
    dataset: dict[str, Any]
    detector: dict[str, Any]
    detector_baseline: bool
    trainer: TrainerOptions
    cache_dir: Path | None
    cache_storage: Storage
    plugins: list[str]
    seed: int = Field(ge=0, lt=1 << 32)

    @property
    def baseline(self) -> dict[str, Any] | None:
        return self.detector if self.detector_baseline else None


@contextmanager
def hydra_job(config: DictConfig) -> Iterator[tuple[dict[str, Any], Path]]:
    """The resolved config and the job's own folder, held for as long as the job runs."""
    folder = Path(HydraConfig.get().runtime.output_dir)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # Weight decay drives unused weights to denormal numbers, which are slow on Intel CPUs.
    torch.set_flush_denormal(True)
    try:
        with command(), claim(folder):
            values = resolve(config)
            import_plugins(values["plugins"])
            yield values, folder
    finally:
        with suppress(OSError):
            folder.rmdir()  # if a refused job left it empty


def resolve(config: DictConfig) -> dict[str, Any]:
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise CiteError(
            f"Give a value for {error.full_key}, as in {error.full_key}=PATH."
        ) from error
    except OmegaConfBaseException as error:
        raise CiteError(f"{error.full_key}: {reason(error)}") from error
    return values


def compose(overrides: list[str]) -> dict[str, Any]:
    """The values that train.py would get from these overrides."""
    try:
        with hydra.initialize_config_module("cite.conf", version_base="1.3"):
            return resolve(hydra.compose("train", overrides))
    except HydraException as error:
        raise CiteError(" ".join(str(error).partition("Config search path")[0].split())) from error


def typed_keys() -> list[str]:
    """The keys that the user set on the command line."""
    return [
        override.lstrip("+~").partition("=")[0] for override in HydraConfig.get().overrides.task
    ]


def import_plugins(modules: list[str]) -> None:
    for module in modules:
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise CiteError(f"plugins: cannot import {module}: {reason(error)}") from error
