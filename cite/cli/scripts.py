"""What train.py and evaluate.py do: Hydra's command line, its sweeps, and the summary."""

import os
import re
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from cite.cli.console import command
from cite.cli.summary import describe
from cite.errors import CiteError, import_extra
from cite.grounding.run_folder import NO_EFFECT, AlreadyFinished
from cite.storage import digest
from cite.training.config import Task, completed, explaining, resolve
from cite.training.jobs import remove_if_empty, run_job

OVERRIDE = re.compile(r"(?!-)[^=]+=.*", re.DOTALL)


def _main(task: Task) -> None:
    with command():
        sys.argv[1:] = completed_arguments(sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or it would print a traceback for its own folder
    try:
        with explaining():
            hydra.main("pkg://cite.conf", task)(_train if task == "train" else _evaluate)()
    except CiteError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: Cannot write {error.filename}: {error.strerror}. Choose another run_dir.")


train, evaluate = partial(_main, "train"), partial(_main, "evaluate")


def completed_arguments(arguments: list[str]) -> list[str]:
    """With what the user may leave out: the data set's format, and -m for a study."""
    overrides = list(filter(OVERRIDE.fullmatch, arguments))
    for override in overrides:
        # Before Hydra, which would only say that it cannot find such a config.
        if launcher := re.match("hydra/launcher=(joblib|submitit)", override):
            import_extra(f"hydra_plugins.hydra_{launcher[1]}_launcher", override, launcher[1])
    flags = {argument.partition("=")[0] for argument in arguments if argument.startswith("-")}
    added = completed(overrides, {}, not flags & {"-cn", "--config-name"})[len(overrides) :]
    is_study = any(re.match("study=(?!null)", override) for override in overrides)
    has_mode = flags & {"-m", "--multirun", "-c", "--cfg", "-i", "--info", "-h", "--help"}
    return [*["-m"] * (is_study and not has_mode), *added, *arguments]


def _train(composed: DictConfig) -> None:
    _run("train", composed)


def _evaluate(composed: DictConfig) -> None:
    _run("evaluate", composed)


def _run(task: Task, composed: DictConfig) -> None:
    job = HydraConfig.get()
    folder, in_sweep = Path(job.runtime.output_dir), job.mode == RunMode.MULTIRUN
    with command(), ExitStack() as stack:
        stack.callback(remove_if_empty, folder)  # Hydra makes it before anything is checked
        config = resolve(task, composed, job.overrides.task, {})
        try:
            run = run_job(task, config, folder, in_sweep)
        except AlreadyFinished:
            if not in_sweep:
                raise
            print(f"Skipped, since it has finished: {folder}")
            return
        if run.is_main:
            print(describe(run.metrics, run.folder))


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


OmegaConf.register_resolver("job_folder", job_folder, replace=True)
