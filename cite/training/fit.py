"""Run Lightning's training loop on a network."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from hydra.utils import instantiate
from lightning import Callback, Trainer
from lightning.pytorch import loggers
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from cite import ranks
from cite.errors import CiteError, missing_extra, reason
from cite.grounding.run_folder import CHECKPOINT, LOGS
from cite.model import Criterion, Network
from cite.runtime import choose_precision
from cite.training.checkpoints import EachEpoch, WholeFiles
from cite.training.config import explaining
from cite.training.data import GroundingData
from cite.training.module import GroundingModule
from cite.training.schedule import Schedule
from cite.training.settings import Experiment, LoggerName

log = logging.getLogger(__name__)


def build_trainer(experiment: Experiment, folder: Path) -> tuple[Trainer, Schedule]:
    for name in ("lightning.pytorch", "lightning.fabric"):  # they list devices, and give tips
        logging.getLogger(name).setLevel(logging.WARNING)
    schedule = Schedule()
    device = experiment.device
    options: dict[str, Any] = {
        "accelerator": device.type,
        "devices": [device.index]
        if device.index and not experiment.cluster
        else experiment.devices,
        "precision": choose_precision(experiment.precision, device),
        "default_root_dir": folder,
        "logger": _loggers(experiment.logger, folder),
        "enable_model_summary": False,
        "enable_progress_bar": sys.stderr.isatty(),
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
        "use_distributed_sampler": False,  # it would pad val with repeated photos
    } | experiment.trainer
    if options.pop("strategy", "ddp") not in ("auto", "ddp"):
        raise CiteError("trainer.strategy: several devices always train through DDP.")
    if experiment.cluster:
        # Buffers are averaged before each validation instead.
        options["strategy"] = DDPStrategy(forward_sync_buffers=False)
    callbacks: list[Callback] = [schedule, *_users_own(options, "callbacks")]
    if any(isinstance(callback, Checkpoint) for callback in callbacks):
        raise CiteError("trainer.callbacks: a run keeps its own checkpoint, and its best model.")
    if options.get("enable_checkpointing", True):
        callbacks.append(EachEpoch(folder / CHECKPOINT, experiment))
    if options["enable_progress_bar"] and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.append(TQDMProgressBar())
    plugins = [WholeFiles(), experiment.cluster or LightningEnvironment()]
    plugins += _users_own(options, "plugins")
    try:
        return Trainer(callbacks=callbacks, plugins=plugins, **options), schedule
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise CiteError(f"trainer: {reason(error)}") from error


def _users_own(options: dict[str, Any], key: str) -> list[Any]:
    """Takes them out of the options. They come from the user's command, never from a saved run."""
    given = options.pop(key, None) or []
    listed = given if isinstance(given, list) else [given]
    if not all(isinstance(item, dict) and "_target_" in item for item in listed):
        raise CiteError(f"Name each by its class, as in '+trainer.{key}=[{{_target_:my.Class}}]'.")
    with explaining():
        return [
            instantiate(item, _convert_="all", _execution_whitelist_=str(item["_target_"]))
            for item in listed
        ]


def fit(
    trainer: Trainer,
    schedule: Schedule,
    experiment: Experiment,
    network: Network,
    criterion: Criterion,
    data: GroundingData,
    is_trained: bool,
) -> None:
    """Train `network`, or continue from the checkpoint, and leave it with its best weights."""
    if experiment.trainer.get("max_epochs") is None:
        trainer.fit_loop.max_epochs = experiment.optimisation.epochs_for(len(data.plans))
    module = GroundingModule(
        network.train(),
        criterion,
        experiment.optimisation,
        experiment.seed,
        experiment.head is not None,
        settles=not experiment.by_earlier_release,
    )
    resume = None
    if isinstance(saver := trainer.checkpoint_callback, EachEpoch):
        saver.data = data.identity
        resume = ranks.on_main(lambda: saver.path if saver.path.exists() else None)
    with redirect_stdout(sys.stderr), _passing_on_interrupts(trainer.default_root_dir):
        if not resume and (experiment.architecture.starts_well or is_trained):
            trainer.validate(module, data, verbose=False)
        trainer.fit(module, data, ckpt_path=resume)
    schedule.refuse_a_collapse()
    if schedule.best_weights:
        network.load_state_dict(schedule.best_weights)
    network.eval().to(experiment.device)


@contextmanager
def _passing_on_interrupts(folder: str) -> Iterator[None]:
    """Lightning answers Ctrl-C and SIGTERM with a silent exit, the second with a status of 0."""
    advice = f"To continue, repeat the command with run_dir={folder}"
    try:
        yield
    except SIGTERMException:
        raise CiteError(f"Training was stopped by SIGTERM. {advice}") from None
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            log.warning(advice)
            raise stop.__context__ from None
        raise


def _loggers(name: LoggerName, folder: Path) -> list[loggers.Logger]:
    # A continued run writes to a new version, so the earlier epochs' log stays.
    chosen: list[loggers.Logger] = [loggers.CSVLogger(folder, LOGS, flush_logs_every_n_steps=1)]
    try:
        if name == "tensorboard":
            chosen.append(loggers.TensorBoardLogger(folder, name="tensorboard"))
        elif name == "wandb":
            chosen.append(loggers.WandbLogger(name=folder.name, save_dir=folder, project="cite"))
    except ModuleNotFoundError as error:
        raise missing_extra(f"logger={name}", name) from error
    return chosen
