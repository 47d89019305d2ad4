"""Run Lightning's training loop on a network."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch import loggers
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from cite.errors import CiteError, reason
from cite.model import Network
from cite.pipeline.batches import FeatureSplit
from cite.runtime import choose_precision
from cite.training.data import GroundingData
from cite.training.module import GroundingModule
from cite.training.schedule import Schedule
from cite.training.settings import Experiment, LoggerName


def build_trainer(experiment: Experiment, folder: Path) -> tuple[Trainer, Schedule]:
    schedule = Schedule()
    device = experiment.device
    options: dict[str, Any] = {
        "accelerator": device.type,
        "devices": 1 if device.index is None else [device.index],
        "precision": choose_precision(experiment.precision, device),
        "default_root_dir": folder,
        "logger": _loggers(experiment.logger, folder),
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": sys.stderr.isatty(),
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
    } | experiment.trainer
    callbacks: list[Callback] = [schedule]
    if options["enable_progress_bar"]:
        callbacks.append(TQDMProgressBar())
    try:
        return Trainer(callbacks=callbacks, **options), schedule
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise CiteError(f"trainer: {reason(error)}") from error


def fit(
    trainer: Trainer,
    schedule: Schedule,
    experiment: Experiment,
    network: Network,
    train: FeatureSplit,
    val: FeatureSplit,
) -> None:
    """Train `network`, and leave it with its best weights on val."""
    on_detector = experiment.architecture.needs_detector
    sampling = None if on_detector else experiment.sampling
    data = GroundingData(train, val, sampling, experiment.optimisation.batch_size, experiment.seed)
    if experiment.trainer.get("max_epochs") is None:
        trainer.fit_loop.max_epochs = experiment.optimisation.epochs_for(len(data.plans))
    module = GroundingModule(network.train(), experiment.optimisation)
    with redirect_stdout(sys.stderr):
        if on_detector or experiment.init_from:  # the starting point already answers well
            trainer.validate(module, data, verbose=False)
        trainer.fit(module, data)
    if schedule.best_weights:
        network.load_state_dict(schedule.best_weights)
    network.eval().to(experiment.device)


def _loggers(name: LoggerName, folder: Path) -> list[loggers.Logger]:
    chosen: list[loggers.Logger] = [
        loggers.CSVLogger(folder, name="logs", flush_logs_every_n_steps=1)
    ]
    try:
        if name == "tensorboard":
            chosen.append(loggers.TensorBoardLogger(folder, name="tensorboard"))
        elif name == "wandb":
            chosen.append(loggers.WandbLogger(name=folder.name, save_dir=folder, project="cite"))
    except ModuleNotFoundError as error:
        raise CiteError(
            f'logger={name} is not installed. In the checkout: pip install ".[{name}]"'
        ) from error
    return chosen
