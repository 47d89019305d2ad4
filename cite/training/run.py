"""One run, from photos and annotations to a saved model and its test accuracy."""

import logging
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer, seed_everything

from cite import ranks
from cite.errors import CiteError
from cite.features import Encoders
from cite.features.backbones import Backbone
from cite.grounding.absence import calibrate
from cite.grounding.evaluation import check_sizes, evaluate
from cite.grounding.run_folder import CHECKPOINT, MODEL
from cite.grounding.saved import Model, ModelConfig, load_model
from cite.model import NETWORKS, TrainingPhrases
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.index import open_index
from cite.pipeline.photos import Photos, leave_out_shared
from cite.pipeline.phrase_store import fit_text, sample_corpus
from cite.pipeline.splits import join_features, open_photos, require_photos
from cite.storage import read_tensors, tensors_digest
from cite.training.end_to_end import EndToEnd, with_pixels, with_tuned_backbone
from cite.training.fit import build_trainer, fit
from cite.training.schedule import Schedule
from cite.training.settings import Experiment

log = logging.getLogger(__name__)

CLUSTERED_PHRASES = 10_000
TUNED_BACKBONE = "backbone.safetensors"  # until the saved model has its copy
SUMMARY = ("epochs", "best_epoch", "val_accuracy", "train_images", "train_phrases")


def train(experiment: Experiment, folder: Path) -> dict[str, Any]:
    """Train, save the best model on val in `folder`, and return that saved model's metrics.

    A run that was stopped continues from its checkpoint, or from its saved model.
    """
    trainer, schedule = build_trainer(experiment, folder)
    model, splits = prepare(experiment)
    was_saved = ranks.on_main((folder / MODEL).exists)
    if not was_saved:
        _fit_and_save(trainer, schedule, experiment, model, splits, folder)

    # From the saved folder, by the code of evaluate.py: what is reported is what was saved.
    model = load_model(folder / MODEL, experiment.device)
    summary = {key: model.config.training[key] for key in SUMMARY}
    left_out = {
        name: {"missing": split.photos.skipped_images, "unreadable": len(split.photos.unreadable)}
        for name, split in splits.items()
    }
    left_out["train"]["also_in_val_or_test"] = splits["train"].photos.shared_images
    resumed_from = summary["epochs"] if was_saved else schedule.resumed_from
    metrics = evaluate(
        model,
        experiment.dataset,
        "test" if "test" in splits else "val",
        folder,
        experiment.cache,
        experiment.storage,
        experiment.baseline,
        summary | {"resumed_from_epoch": resumed_from, "left_out_images": left_out},
    )
    for name in (CHECKPOINT, TUNED_BACKBONE):
        (folder / name).unlink(missing_ok=True)
    return metrics


def _fit_and_save(
    trainer: Trainer,
    schedule: Schedule,
    experiment: Experiment,
    model: Model,
    splits: dict[str, FeatureSplit],
    folder: Path,
) -> None:
    train, val, dataset = splits["train"], splits["val"], experiment.dataset
    log.info(f"Training on {train.phrase_count:,} phrases in {len(train):,} photos")
    if rate := experiment.optimisation.backbone_lr:
        assert model.encoders and isinstance(model.encoders.regions, Backbone)
        whole = EndToEnd(model.network, model.encoders.regions, rate)
        pictured = (with_pixels(model.encoders.regions, dataset, split) for split in (train, val))
        fit(trainer, schedule, experiment, whole, *pictured)
        ranks.on_main(lambda: whole.save_backbone(folder / TUNED_BACKBONE))
        model.encoders = with_tuned_backbone(model.encoders, folder / TUNED_BACKBONE, model.device)
        model.config.training["departures"] = _departures(model.encoders, model.config)
        state, stored = model.config.text_state, (experiment.cache, experiment.storage)
        val = join_features(dataset, {"val": val.photos}, model.encoders, state, *stored)["val"]
    else:
        fit(trainer, schedule, experiment, model.network, train, val)

    model.config.calibration = calibrate(model, val)
    best = schedule.best_accuracy if schedule.best_weights else None
    figures = (schedule.epochs, schedule.best_epoch, best, len(train), train.phrase_count)
    model.config.training |= dict(zip(SUMMARY, figures, strict=True))
    ranks.on_main(lambda: model.save(folder / MODEL))


def prepare(experiment: Experiment) -> tuple[Model, dict[str, FeatureSplit]]:
    """The untrained model and the splits with their features. Quick checks come first."""
    dataset, cache = experiment.dataset, experiment.cache
    parent = _load_parent(experiment)
    if parent:
        encoders = parent.encoders
    else:
        encoders = (
            Encoders.build(experiment.encoders, experiment.device) if experiment.encoders else None
        )
    if experiment.optimisation.backbone_lr and not (
        encoders and isinstance(encoders.regions, Backbone)
    ):
        raise CiteError("optim.backbone_lr needs a backbone to tune: regions=vgg16 or timm.")

    index = open_index(dataset, cache)
    opened = open_photos(dataset, index, ["train", "val", *(["test"] * ("test" in index.splits))])
    if encoders:
        leave_out_shared(opened["train"], [opened[split] for split in opened if split != "train"])
        require_photos(dataset, opened)
        for part in encoders.parts.values():
            part.identity()  # finds or downloads each one's files
    if experiment.baseline and encoders and encoders.regions:
        Encoders.build({"detector": experiment.baseline}, experiment.device).proposer.identity()

    if parent:
        text_file, text_state = parent.text_file, parent.config.text_state
    else:
        concepts = experiment.assignment.count(
            experiment.architecture.K, _categories(opened["train"])
        )
        text_file = fit_text(encoders.text, opened["train"].samples, cache) if encoders else None
        text_state = tensors_digest(read_tensors(text_file, verify=False)) if text_file else ""
    add_truth = experiment.sampling.add_truth and not experiment.architecture.needs_detector
    splits = join_features(
        dataset, opened, encoders, text_state, cache, experiment.storage, add_truth
    )

    seed_everything(experiment.seed, verbose=False)
    if parent:
        check_sizes(parent, splits["train"])
        config, network = parent.config.model_copy(deep=True), parent.network
    else:
        region_size, phrase_size = splits["train"].feature_sizes()
        config = ModelConfig(
            network=experiment.architecture.model_dump(mode="json") | {"K": concepts},
            assignment=experiment.assignment.model_dump(mode="json"),
            encoders=None,  # filled in when the model is saved
            region_size=region_size,
            phrase_size=phrase_size,
            text_state=text_state,
        )
        network = config.build_network()
        network.assigner.fit(_training_phrases(splits["train"]))
    config.storage, config.precision = experiment.storage, experiment.precision
    config.training = {
        "cite_version": version("cite-grounding"),
        "dataset": dataset.name,
        "seed": experiment.seed,
        "init_from": parent and {"weights": parent.weights_digest(), **parent.config.training},
        "departures": _departures(encoders, config),
    }
    return Model(config, network, encoders, text_file, experiment.device), splits


def _departures(encoders: Encoders | None, config: ModelConfig) -> list[str]:
    parts: list[Any] = [
        *(encoders.parts.values() if encoders else ()),
        NETWORKS.build(config.network),
    ]
    return [line for part in parts for line in part.departures()]


def _load_parent(experiment: Experiment) -> Model | None:
    if experiment.init_from is None:
        return None
    parent = load_model(experiment.init_from, experiment.device)
    on_detector = NETWORKS.build(parent.config.network).needs_detector
    if on_detector != experiment.architecture.needs_detector:
        recipe = "detector" if on_detector else "paper"
        raise CiteError(
            f"init_from={experiment.init_from} has to be fine-tuned with recipe={recipe}."
        )
    return parent


def _categories(photos: Photos) -> Iterator[Sequence[str]]:
    return (phrase.categories for sample in photos.samples for phrase in sample.phrases)


def _training_phrases(split: FeatureSplit) -> TrainingPhrases:
    def categorised() -> Iterator[tuple[str, Sequence[str]]]:
        for sample in split.photos.samples:
            for phrase in sample.phrases:
                yield split.phrases.canonical(phrase.text), phrase.categories

    def features() -> torch.Tensor:
        texts = sample_corpus(split.photos.samples, split.phrases).phrases
        return split.phrases.features(texts[:CLUSTERED_PHRASES])

    return TrainingPhrases(categorised, features)
