"""Carry out one training run or evaluation in its folder, on one device or several."""

import json
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from cite import ranks
from cite.errors import CiteError
from cite.grounding.run_folder import METRICS, as_recorded, claim, recorded_settings
from cite.logs import reporting
from cite.registry import parse
from cite.storage import write_json
from cite.training import launch
from cite.training.config import Config, Task, import_plugins
from cite.training.experiment import evaluation_from, experiment_from, suited_to_labels
from cite.training.options import TrainerOptions


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever a model's path does, as in `cite.load(run)`."""

    folder: Path
    metrics: dict[str, Any] = field(repr=False)  # as in its metrics.json
    # Under torchrun or srun, every process gets the run, and one is the main one.
    is_main: bool = field(default_factory=ranks.is_main, repr=False)

    def __fspath__(self) -> str:
        return str(self.folder)


def run_job(task: Task, config: Config, folder: Path, in_sweep: bool = False) -> Run:
    trainer = config.values["trainer"]
    with ExitStack() as stack:
        stack.callback(remove_if_empty, folder)
        asked = launch.asked_devices(parse(TrainerOptions, trainer, "trainer").model_dump())
        cluster = launch.find_cluster(asked)
        if in_sweep and (cluster or asked > 1):
            raise CiteError(
                "A sweep's job uses one device. Run the jobs side by side with "
                "hydra/launcher=joblib or submitit_slurm, or start each one alone, without -m, "
                "on several devices."
            )
        if cluster:
            stack.enter_context(launch.joined(cluster, trainer))
            folder = ranks.gather(folder)[0]  # each process has its own time in the default name
        elif asked > 1:
            return _run_in_processes(task, config, folder)
        # Weight decay drives unused weights to denormal numbers, which are slow on Intel CPUs.
        torch.set_flush_denormal(True)
        stack.callback(torch.set_flush_denormal, False)
        if task == "evaluate":
            ranks.on_main(lambda: stack.enter_context(claim(folder)))
            evaluation, split = evaluation_from(config)
            with evaluation.cache.in_use():
                return Run(folder, evaluation.write(split, folder))

        from cite.training.run import train  # Lightning is slow to import

        recorded = recorded_settings(folder)
        config = config._replace(values=as_recorded(config.values, recorded, config.typed))
        config = suited_to_labels(config, recorded.get("model.name"))
        ranks.on_main(lambda: stack.enter_context(claim(folder, config.values)))
        experiment = replace(experiment_from(config), cluster=cluster)
        with experiment.cache.in_use():
            return Run(folder, train(experiment, folder))


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _run_in_processes(task: Task, config: Config, folder: Path) -> Run:
    with tempfile.TemporaryDirectory(prefix="cite-job-") as scratch:
        job = Path(scratch, "job.json")
        write_json(job, [task, config, str(folder), sys.path])
        if not launch.start_processes(config.values["trainer"], __name__, str(job)):
            error = job.with_suffix(".error")
            raise CiteError(
                json.loads(error.read_bytes()) if error.exists() else "A process failed."
            )
    return Run(folder, json.loads((folder / METRICS).read_bytes()))


def _work(job: Path) -> None:
    task, (values, typed), folder, sys.path[:] = json.loads(job.read_bytes())
    try:
        with reporting():
            import_plugins(values["plugins"])
            run_job(task, Config(values, typed), Path(folder))
    except (CiteError, OSError) as error:
        write_json(job.with_suffix(".error"), str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
