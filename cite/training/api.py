"""`cite.train` and `cite.evaluate`: the two scripts, for a program or a notebook."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from cite.datasets import Dataset
from cite.errors import CiteError
from cite.logs import reporting
from cite.training.config import Task, compose, name_or_root
from cite.training.jobs import Run, run_job

type Location = str | PathLike[str]
type Data = Location | Mapping[str, Any] | None


def train(
    dataset: Data = None, *overrides: str, config_dir: Location | None = None, **settings: Any
) -> Run:
    """Train a model, as train.py does. Repeat the call with its `run_dir` to continue a run.

    Args:
        dataset: A folder, whose format is recognised; a data set's name; a dict of its settings,
            such as `{"name": "coco", "root": "photos"}`; or a dict of named folders, to mix.
        *overrides: As on the command line, such as `"model.K=8"`.
        config_dir: A folder with config groups of your own.
        **settings: Any setting of train.py. Text chooses from a group, as in `assign="kmeans"`,
            and a dict sets its keys, as in `trainer={"max_epochs": 3}`.

    Returns:
        The run, with its `metrics` and `folder`.

    Example:
        run = cite.train("my_photos", run_dir="runs/a", trainer={"max_epochs": 3})
        print(run.metrics["accuracy"], cite.load(run).ground("photo.jpg", "a red hat"))
    """
    return _run("train", dataset, overrides, config_dir, settings)


def evaluate(
    checkpoint: Location,
    dataset: Data = None,
    *overrides: str,
    config_dir: Location | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a saved model, as evaluate.py does. Its predictions are written to `run_dir`.

    Args:
        checkpoint: A run, a model folder, "bundled" or a hub id, also of a bare detector.
        dataset, *overrides, config_dir: As for `train`.
        **settings: Any setting of evaluate.py, such as `split="val"`.

    Returns:
        The metrics, as in metrics.json.

    Example:
        cite.evaluate("bundled", "my_photos", split="val")["accuracy"]
    """
    settings["checkpoint"] = checkpoint
    return _run("evaluate", dataset, overrides, config_dir, settings).metrics


def _run(
    task: Task,
    dataset: Data,
    overrides: tuple[str, ...],
    config_dir: Location | None,
    settings: dict[str, Any],
) -> Run:
    with reporting():
        if dataset is not None:
            settings["dataset"] = _dataset_settings(dataset)
        for override in overrides:
            if not isinstance(override, str) or not ("=" in override or override.startswith("~")):
                raise CiteError(f'{override!r} is not an override, such as "split=val".')
        config = compose(task, overrides, settings, Path(config_dir) if config_dir else None)
        if "study" in config.typed:
            raise CiteError("A study is a sweep: run it with train.py, or loop over cite.train.")
        return run_job(task, config, Path(str(config.values["run_dir"])).expanduser())


def _dataset_settings(dataset: Location | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(dataset, Mapping):
        is_settings = dataset.keys() & {"parts", *Dataset.model_fields}
        return dataset if is_settings else {"parts": dataset}
    if not isinstance(dataset, str | PathLike):
        raise CiteError("Give the data set as a folder, a name, or a dict of named folders.")
    return name_or_root(dataset)
