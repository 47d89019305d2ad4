"""What train.py and evaluate.py share: reading Hydra's config into plain values."""

import importlib
import logging
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator

from cite import ranks
from cite.cli.console import command
from cite.cli.launch import processes
from cite.errors import CiteError, missing_extra, reason
from cite.grounding.run_folder import NO_EFFECT, AlreadyFinished, claim
from cite.pipeline.cache import Storage
from cite.registry import Settings, parse
from cite.runtime import Precision, choose_device
from cite.storage import digest


class TrainerOptions(Settings):
    """The options that evaluation needs too. All others go to Lightning as they are."""

    model_config = ConfigDict(extra="allow")

    accelerator: str = "auto"
    devices: PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] = 1
    precision: Precision = "auto"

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


class Job(NamedTuple):
    values: dict[str, Any]  # the resolved config
    folder: Path
    cluster: Any  # in a run of several processes


def run_job(config: DictConfig, work: Callable[[Job], str], resumable: bool = False) -> None:
    """Hold the job's own folder while `work` runs, and print what that returns."""
    own_folder = Path(HydraConfig.get().runtime.output_dir)
    in_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # Weight decay drives unused weights to denormal numbers, which are slow on Intel CPUs.
    torch.set_flush_denormal(True)
    with command(), ExitStack() as stack:
        stack.callback(_remove_if_empty, own_folder)
        values = resolve(config)
        parse(TrainerOptions, values["trainer"], "trainer")
        cluster = stack.enter_context(processes(values["trainer"], in_sweep))
        folder = ranks.gather(own_folder)[0]  # each process has its own time in the default name
        try:
            ranks.on_main(lambda: stack.enter_context(claim(folder, values if resumable else None)))
        except AlreadyFinished:
            if not in_sweep:
                raise
            print(f"Skipped, since it has finished: {folder}")
            return
        import_plugins(values["plugins"])
        outcome = work(Job(values, folder, cluster))
        if ranks.is_main():
            print(outcome)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def job_folder() -> str:
    """A name for a sweep's job that depends on its overrides, and not on its place in the sweep."""
    overrides = [
        override
        for override in HydraConfig.get().overrides.task
        if override.lstrip("+").partition("=")[0] not in NO_EFFECT
    ]
    settings = dict(sorted(override.lstrip("+").partition("=")[::2] for override in overrides))
    shown = (f"{key.rpartition('.')[2]}-{value}" for key, value in settings.items())
    # Without "=" and ",", which Hydra would take as its own in checkpoint=THE_FOLDER.
    name = "_".join(part for part in shown if re.fullmatch(r"[\w.-]{1,40}", part, re.ASCII))
    return f"{name[-120:]}_{digest(settings)[:6]}".lstrip("_.-")


OmegaConf.register_new_resolver("job_folder", job_folder, replace=True)


def check_launcher(arguments: Sequence[str]) -> None:
    """Before Hydra, which would only say that it cannot find such a config."""
    for argument in arguments:
        extra = argument.removeprefix("hydra/launcher=").partition("_")[0]
        if argument.startswith("hydra/launcher=") and extra in ("joblib", "submitit"):
            try:
                importlib.import_module(f"hydra_plugins.hydra_{extra}_launcher")
            except ImportError:
                sys.exit(f"Error: {missing_extra(argument, extra)}")


def resolve(config: DictConfig) -> dict[str, Any]:
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        keys = ", ".join(sorted(OmegaConf.missing_keys(config)))
        raise CiteError(f"Give a value for {keys}, as in {error.full_key}=PATH.") from error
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
