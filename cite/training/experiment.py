"""From a config to an experiment or an evaluation, refusing settings that cannot work together."""

from collections.abc import Iterable

from cite.datasets import DATASETS
from cite.errors import CiteError
from cite.features import FEATURES, Can, FeatureSource
from cite.features.encoders import REGISTRIES as ENCODER_GROUPS
from cite.grounding.evaluation import Evaluation
from cite.grounding.loading import open_model
from cite.grounding.saved import Model
from cite.model import ASSIGNMENTS, NETWORKS, Architecture
from cite.pipeline.cache import Cache
from cite.pipeline.splits import require_fit
from cite.registry import parse
from cite.runtime import Runtime
from cite.training.config import Config
from cite.training.options import EvaluateOptions, TrainOptions
from cite.training.settings import Experiment

TRAINING_ONLY = TrainOptions.model_fields.keys() - EvaluateOptions.model_fields.keys()
SAVED_GROUPS = ("features", "model", "assign", "system")  # besides the source's own


def experiment_from(config: Config) -> Experiment:
    own = {key: value for key, value in config.values.items() if key not in ENCODER_GROUPS}
    options = parse(TrainOptions, own)
    cache = Cache(options.cache_dir)
    runtime = cache.runtime(options.trainer.device())
    dataset = DATASETS.build(options.dataset)
    architecture, parent = NETWORKS.build(options.model), None
    if options.init_from:
        parent = _parent(options.init_from, architecture, config, runtime)
        architecture, source = parent.config.architecture(), parent.source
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
    if options.optim.backbone_lr:
        source.backbone()
    if options.optim.schedule == "cosine" and (options.trainer.max_epochs or 0) < 0:
        raise CiteError("optim.schedule=cosine needs an end: set trainer.max_epochs.")
    return Experiment(
        dataset=dataset,
        source=source,
        architecture=architecture,
        assignment=ASSIGNMENTS.build(options.assign),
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
    _keep_saved(parent, config, SAVED_GROUPS, "init_from keeps the saved network and features")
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
    dataset, model = DATASETS.build(options.dataset), open_model(options.checkpoint, runtime)
    decided = {*SAVED_GROUPS, "recipe", "sampling", "optim", "init_from"}
    _keep_saved(model, config, decided, "the saved model decides it")
    trained_on = model.config.training.get("dataset", "NAME")
    if "dataset" not in config.typed and dataset.name == "shapes" != trained_on:
        raise CiteError(f"Name the data set to evaluate on, as in dataset={trained_on}.")

    # Unless told otherwise, compute as the training run did, so that its figure repeats.
    if "trainer.precision" in config.typed:
        model.config.precision = options.trainer.precision
    storage = options.cache_storage if "cache_storage" in config.typed else model.config.storage
    if options.proposals_folder:
        proposer = model.source.parts.get("proposals")
        if not (proposer and "folder" in type(proposer).model_fields):
            raise CiteError("proposals_folder is for models trained with proposals=files.")
        proposer.change("folder", options.proposals_folder)
    return Evaluation(model, dataset, cache, storage, options.baseline(runtime)), options.split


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
