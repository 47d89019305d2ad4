"""From train.py's settings to an experiment, refusing those that cannot work together."""

from collections.abc import Sequence
from typing import Any

from cite.cli.config import CommonOptions
from cite.datasets import DATASETS
from cite.errors import CiteError
from cite.features.encoders import GROUPS, EncoderSettings
from cite.grounding.grounder import find_model
from cite.model import ASSIGNMENTS, NETWORKS
from cite.pipeline.cache import Cache
from cite.registry import parse
from cite.training.settings import Experiment, LoggerName, Optimisation, Sampling


class TrainOptions(CommonOptions):
    proposals: dict[str, Any]
    regions: dict[str, Any]
    text: dict[str, Any]
    model: dict[str, Any]
    assign: dict[str, Any]
    sampling: Sampling
    optim: Optimisation
    init_from: str | None
    logger: LoggerName
    run_dir: str
    paper: dict[str, Any]  # the data set's settings, which the paper recipe refers to


def experiment_from(values: dict[str, Any], typed: Sequence[str] = ()) -> Experiment:
    options = parse(TrainOptions, values)
    # Before the model's settings, so that a clash between groups is reported as that.
    encoders = _encoders(
        options, NETWORKS.build({"name": options.model.get("name")}).needs_detector
    )
    architecture = NETWORKS.build(options.model)
    if options.init_from:
        _refuse(
            typed,
            ("model", "assign", "system", *GROUPS),
            "init_from keeps the saved model's network and features",
        )
    if options.init_from and architecture.needs_detector:
        _refuse(typed, ("detector",), "init_from keeps the saved model's detector")
    if architecture.needs_detector:
        _refuse(typed, ("sampling",), "recipe=detector ranks a shortlist and samples no pairs")
    trainer = options.trainer.model_extra or {}
    if options.optim.schedule == "cosine" and (trainer.get("max_epochs") or 0) < 0:
        raise CiteError("optim.schedule=cosine needs an end: set trainer.max_epochs.")
    return Experiment(
        dataset=DATASETS.build(options.dataset),
        encoders=encoders,
        architecture=architecture,
        assignment=ASSIGNMENTS.build(options.assign),
        sampling=options.sampling,
        optimisation=options.optim,
        init_from=find_model(options.init_from) if options.init_from else None,
        baseline=options.baseline,
        cache=Cache(options.cache_dir),
        storage=options.cache_storage,
        device=options.trainer.device(),
        precision=options.trainer.precision,
        logger=options.logger,
        trainer=trainer,
        seed=options.seed,
        devices=options.trainer.devices,
    )


def _encoders(options: TrainOptions, needs_detector: bool) -> EncoderSettings | None:
    groups = {group: getattr(options, group) for group in GROUPS}
    names = {settings.get("name") for settings in groups.values()}
    if options.dataset.get("name") == "hdf5" or "stored" in names:
        if names != {"stored"} or options.dataset.get("name") != "hdf5" or needs_detector:
            raise CiteError(
                "dataset=hdf5 holds finished features, so it takes no other recipe, proposals, "
                "regions or text; and only it has stored ones."
            )
        if options.model.get("spatial"):
            raise CiteError(
                "HDF5 features already include the spatial values. Set model.spatial=0."
            )
        return None
    if "detector" not in names and not needs_detector:
        return groups
    if any(settings != {"name": "detector"} for settings in groups.values()):
        raise CiteError(
            "A detector supplies proposals, regions and text together, so none can be replaced, "
            "and model=ranker needs one. Use recipe=detector as it is, or recipe=paper."
        )
    return {"detector": options.detector}


def _refuse(typed: Sequence[str], groups: Sequence[str], why: str) -> None:
    for key in typed:
        if key.partition(".")[0] in groups:
            raise CiteError(f"{key} would have no effect: {why}.")
