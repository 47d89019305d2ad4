"""From a config to an experiment or an evaluation, refusing settings that cannot work together."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cite.datasets import DATASETS
from cite.datasets.splitting import SPLITTING
from cite.errors import CiteError
from cite.features import FEATURES, Can, FeatureSource
from cite.features.encoders import REGISTRIES as ENCODER_GROUPS
from cite.grounding.evaluation import Evaluation
from cite.grounding.loading import open_model
from cite.grounding.run_folder import MODEL, recorded_settings
from cite.grounding.saved import Model
from cite.model import ASSIGNMENTS, NETWORKS, Architecture
from cite.model.instances import InstanceHead
from cite.model.ranker import Ranker
from cite.pipeline.cache import Cache
from cite.pipeline.index import open_index
from cite.pipeline.splits import require_fit
from cite.registry import parse
from cite.runtime import Runtime
from cite.training.classes import are_classes
from cite.training.config import Config
from cite.training.options import EvaluateOptions, TrainOptions
from cite.training.settings import Experiment

TRAINING_ONLY = TrainOptions.model_fields.keys() - EvaluateOptions.model_fields.keys()
DEVICE_KEYS = {
    f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "strategy", "precision")
}
SAVED_GROUPS = ("features", "model", "assign", "system")  # besides the source's own


def suited_to_labels(config: Config, recorded: str | None) -> Config:
    """The detector recipe trains the instance head on classes, and the reader on free text.

    `recorded` is the network of a run that is being continued.
    """
    values, kind = config.values, Ranker if recorded == "ranker" else InstanceHead
    own = kind.defaults()
    settings = {key.partition(".")[2] for key in config.typed_in("model", "system")}
    if values["model"]["name"] != "reader" or not settings <= own.keys() - {"name"}:
        return config
    if recorded is None:
        options = _options(config)
        train = open_index(DATASETS.build(options.dataset), Cache(options.cache_dir)).splits
        recorded = "instances" if "train" in train and are_classes(train["train"]) else None
    if recorded not in ("instances", "ranker"):
        return config
    chosen = own | {key: values["model"][key] for key in settings} | {"name": recorded}
    return config._replace(values=values | {"model": chosen})


def _options(config: Config) -> TrainOptions:
    return parse(TrainOptions, {k: v for k, v in config.values.items() if k not in ENCODER_GROUPS})


def experiment_from(config: Config) -> Experiment:
    options = _options(config)
    cache = Cache(options.cache_dir)
    runtime = cache.runtime(options.trainer.device())
    dataset = DATASETS.build(options.dataset)
    architecture, parent = NETWORKS.build(options.model), None
    assign = options.assign
    if options.init_from:
        parent = _parent(options.init_from, architecture, config, runtime)
        source = parent.source
        is_same = parent.config.network["name"] == architecture.name
        if is_same or architecture.trains_on != "instances":
            typed = (key.partition(".")[2] for key in config.typed_in("model"))
            changes = {key: options.model[key] for key in typed if key}
            architecture = NETWORKS.build(parent.config.network | changes)
            assign = assign if config.typed_in("assign") else parent.config.assignment
    else:
        source = _source(config).place(runtime)

    require_fit(dataset, source)
    for ability, advice in architecture.needs().items():
        if ability not in source.can:
            raise CiteError(advice)
    if not architecture.trains_on:
        raise CiteError(
            "An untrained detector has no network to train. To train one on its features, use "
            "recipe=detector detector.model=NAME."
        )
    if architecture.trains_on != "pairs":
        _refuse(config.typed_in("sampling"), f"model={architecture.name} samples no pairs")
    if architecture.trains_on == "instances" and "optim.batch_size" in config.typed:
        _refuse(
            ["optim.batch_size"], "on classes, model.photos sets the batch, unless model=reader"
        )
    if options.optim.backbone_lr:
        source.backbone()
    if options.optim.schedule == "cosine" and (options.trainer.max_epochs or 0) < 0:
        raise CiteError("optim.schedule=cosine needs an end: set trainer.max_epochs.")
    return Experiment(
        dataset=dataset,
        source=source,
        architecture=architecture,
        assignment=ASSIGNMENTS.build(assign),
        sampling=options.sampling if architecture.trains_on == "pairs" else None,
        optimisation=options.optim,
        parent=parent,
        baseline=options.baseline(runtime),
        cache=cache,
        storage=options.cache_storage,
        device=runtime.device,
        precision=options.trainer.precision,
        logger=options.logger,
        trainer=options.trainer.for_lightning(),
        seed=options.seed,
        workers=options.workers,
        devices=options.trainer.devices,
    )


def _source(config: Config) -> FeatureSource:
    name = config.values["features"]["name"]
    kind = FEATURES.find(name)
    unused = {"features", *ENCODER_GROUPS} - set(kind.groups)
    _refuse(
        (key for key in config.typed_in(*unused) if key != "features"),
        f"features={name} supplies the boxes, their features and the phrases' together. "
        "To replace one of them, use recipe=paper on a data set with photos",
    )
    return kind.from_groups(name, config.values)


def _parent(name: str, recipes_own: Architecture, config: Config, runtime: Runtime) -> Model:
    parent = open_model(name, runtime)
    # The instance head is a new network beside the saved one.
    is_new = recipes_own.trains_on == "instances"
    if parent.config.architecture().trains_on == "instances" and not is_new:
        raise CiteError(
            f"init_from={name} learned classes, and cannot go on to free text. Start from the "
            "bundled model, or add model=instances to take these phrases as classes."
        )
    kept = ("features",) if is_new else SAVED_GROUPS
    if recipes_own.name == parent.config.network["name"]:  # naming it changes nothing
        config = config._replace(typed=[key for key in config.typed if key != "model"])
    _keep_saved(parent, config, kept, "init_from keeps the saved network and features")
    on_detector = Can.SCORE_REGIONS in parent.config.architecture().needs()
    if on_detector != (Can.SCORE_REGIONS in recipes_own.needs()):
        recipe = "detector" if on_detector else "paper"
        raise CiteError(f"init_from={name} has to be fine-tuned with recipe={recipe}.")
    return parent


def evaluation_from(config: Config) -> tuple[Evaluation, str]:
    """With the split to score."""
    unused = {*TRAINING_ONLY, *ENCODER_GROUPS}
    options = parse(EvaluateOptions, {k: v for k, v in config.values.items() if k not in unused})
    cache = Cache(options.cache_dir)
    runtime = cache.runtime(options.trainer.device())
    model = open_model(options.checkpoint, runtime)
    decided = {*SAVED_GROUPS, "recipe", "sampling", "optim", "init_from"}
    _keep_saved(model, config, decided, "the saved model decides it")
    of_training = config.typed_in("workers", "logger", "trainer")
    _refuse((key for key in of_training if key not in DEVICE_KEYS), "an evaluation trains nothing")
    trained_on = model.config.training.get("dataset", "NAME")
    is_same_kind = options.dataset["name"] == trained_on
    if "dataset" not in config.typed and options.dataset["name"] == "shapes" and not is_same_kind:
        raise CiteError(f"Name the data set to evaluate on, as in dataset={trained_on}.")

    # Unless told otherwise, split and compute as the training run did, so that its figure repeats.
    own = _splitting_of(model, Path(options.checkpoint).expanduser()) if is_same_kind else {}
    kept = (key for key in SPLITTING if key in own and f"dataset.{key}" not in config.typed)
    dataset = DATASETS.build(options.dataset | {key: own[key] for key in kept})
    if "trainer.precision" in config.typed:
        model.config.precision = options.trainer.precision
    storage = options.cache_storage if "cache_storage" in config.typed else model.config.storage
    if options.proposals_folder:
        proposer = model.source.parts.get("proposals")
        if not (proposer and "folder" in type(proposer).model_fields):
            raise CiteError("proposals_folder is for models trained with proposals=files.")
        proposer.change("folder", options.proposals_folder)
    return Evaluation(model, dataset, cache, storage, options.baseline(runtime)), options.split


def _splitting_of(model: Model, path: Path) -> dict[str, Any]:
    """Up to 0.6, only a model's run folder recorded it."""
    if "splitting" in model.config.training:
        return model.config.training["splitting"]
    recorded = recorded_settings(path.parent if path.name == MODEL else path)
    return {key: recorded[name] for key in SPLITTING if (name := f"dataset.{key}") in recorded}


def _keep_saved(model: Model, config: Config, groups: Iterable[str], why: str) -> None:
    """Of what a saved model decides, the user may change only an encoder's precision."""
    parts = model.source.parts
    for key in config.typed_in(*groups, *ENCODER_GROUPS, *parts):
        group, _, setting = key.partition(".")
        if setting != "precision" or group not in parts:
            _refuse([key], why)
        parts[group].change(setting, config.values[group][setting])


def _refuse(keys: Iterable[str], why: str) -> None:
    for key in keys:
        raise CiteError(f"{key} would have no effect: {why}.")
