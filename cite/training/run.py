"""One run, from photos and annotations to a saved model and its test accuracy."""

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer, seed_everything

from cite import ranks
from cite.errors import CiteError
from cite.features import Can
from cite.grounding.absence import calibrate
from cite.grounding.detection import calibrate_detection
from cite.grounding.evaluation import Evaluation
from cite.grounding.run_folder import CHECKPOINT, MODEL, TUNED_BACKBONE
from cite.grounding.saved import Model, ModelConfig, load_model
from cite.model import ASSIGNMENTS, Architecture, Calibration, TrainingPhrases
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.classes import Classes, asking_classes, class_names
from cite.pipeline.index import open_index
from cite.pipeline.photos import Photos, leave_out_shared
from cite.pipeline.phrase_store import fit_text, sample_corpus
from cite.pipeline.splits import join_features, open_photos, require_photos
from cite.storage import read_tensors, tensors_digest
from cite.tiles import NO_DETAIL
from cite.training.classes import (
    are_few_phrases,
    choose_detail,
    distinct_names,
    read_resnet,
    second_encoder,
    start_network,
)
from cite.training.data import epoch_shares
from cite.training.end_to_end import EndToEnd, with_pixels
from cite.training.fit import build_trainer, fit
from cite.training.schedule import Schedule
from cite.training.settings import Experiment

log = logging.getLogger(__name__)

CLUSTERED_PHRASES = 10_000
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
    model = load_model(folder / MODEL, experiment.cache.runtime(experiment.device))
    summary = {key: v for key, v in model.config.training.items() if key in (*SUMMARY, "val_ap")}
    left_out = {
        name: {"missing": split.photos.skipped_images, "unreadable": len(split.photos.unreadable)}
        for name, split in splits.items()
    }
    left_out["train"]["also_in_val_or_test"] = splits["train"].photos.shared_images
    resumed_from = summary["epochs"] if was_saved else schedule.resumed_from
    evaluation = Evaluation(
        model, experiment.dataset, experiment.cache, experiment.storage, experiment.baseline
    )
    metrics = evaluation.write(
        "test" if "test" in splits else "val",
        folder,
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
    taught = (
        f"{len(model.config.classes):,} classes"
        if experiment.head
        else f"{train.phrase_count:,} phrases"
    )
    log.info(f"Training on {taught} in {len(train):,} photos")
    if model.config.classes and not experiment.head:
        log.info(
            f"{len(model.config.classes)} distinct phrases are too few to learn a language from, "
            "so the model will answer all other phrases as before."
        )
    criterion = model.config.architecture().criterion(model.network.assigner)
    parent = experiment.parent
    is_trained = bool(parent and parent.config.network == model.config.network)
    if rate := experiment.optimisation.backbone_lr:
        backbone = model.source.backbone()
        whole = EndToEnd(model.network, backbone, rate)
        train, shown = (with_pixels(backbone, dataset, split) for split in (train, val))
        fit(trainer, schedule, experiment, whole, criterion, train, shown, is_trained)
        ranks.on_main(lambda: whole.save_backbone(folder / TUNED_BACKBONE))
        model.source = model.source.with_backbone(folder / TUNED_BACKBONE)
        model.config.training["departures"] = _departures(model)
        state, stored = model.config.text_state, (experiment.cache, experiment.storage)
        val = join_features(dataset, {"val": val.photos}, model.source, state, *stored)["val"]
    else:
        fit(trainer, schedule, experiment, model.network, criterion, train, val, is_trained)

    _calibrate(model, val, detects=experiment.head is not None)
    best = schedule.best_accuracy if schedule.best_weights else None
    phrases = round(sum(share.phrases for share in epoch_shares(dataset, train.photos.samples)))
    figures = (schedule.epochs, schedule.best_epoch, best, len(train), phrases)
    model.config.training |= dict(zip(SUMMARY, figures, strict=True))
    if experiment.head:
        model.config.training |= {"val_accuracy": None, "val_ap": best}
    ranks.on_main(lambda: model.save(folder / MODEL))


def _calibrate(model: Model, val: FeatureSplit, detects: bool) -> None:
    """Where val has no absent phrase, a phrase is present if one of its boxes is confident."""
    config = model.config
    if config.classes:
        origins = val.photos.samples.origins
        asked = val if detects else asking_classes(val, dict.fromkeys(origins, config.classes))
        config.detection, config.calibration = None, Calibration()
        config.detection = calibrate_detection(model, asked)
    presence = None if detects else calibrate(model, val)
    of_boxes = config.detection.model_dump(exclude={"gap", "first"}) if config.detection else {}
    config.calibration = presence or Calibration(**of_boxes)


def prepare(experiment: Experiment) -> tuple[Model, dict[str, FeatureSplit]]:
    """The untrained model and the splits with their features. Quick checks come first."""
    dataset, source, cache = experiment.dataset, experiment.source, experiment.cache
    architecture, head, parent = experiment.architecture, experiment.head, experiment.parent
    opened = _open_photos(experiment)
    train = opened["train"]
    names: Classes = {}
    if head or (Can.SCORE_REGIONS in source.can and are_few_phrases(train.samples)):
        names = class_names(dataset, train.samples)
    classes = distinct_names(chain(*names.values()), source.canonical)
    detail, resnet = NO_DETAIL, None
    if head:
        if not classes:
            raise CiteError(f"{dataset.label} has no box in train.")
        encoder, size = second_encoder(head, source, parent)
        filled = {"classes": list(map(source.canonical, classes)), "encoder_size": size}
        architecture = head.model_copy(update=filled)
        detail, resnet = choose_detail(head, dataset, train, encoder), read_resnet(head.refiner)
    # A new head joins its parent, unless that is the same head on the same classes.
    continued = parent if parent and _is_built_as(parent, architecture, experiment) else None
    if parent:
        text_file, text_state = parent.text_file, parent.config.text_state
    else:
        text_file = fit_text(source, train.samples, cache)
        text_state = tensors_digest(read_tensors(text_file, verify=False)) if text_file else ""
    if not continued:
        concepts = experiment.assignment.count(architecture.K, _categories(train))
    add_truth = bool(experiment.sampling and experiment.sampling.add_truth)
    splits = join_features(
        dataset, opened, source, text_state, cache, experiment.storage, add_truth, detail
    )
    sizes = splits["train"].feature_sizes()
    if head:
        splits |= {name: asking_classes(splits[name], names) for name in ("train", "val")}
        if not len(splits["val"]):
            raise CiteError(f"The val photos of {dataset.label} have none of train's classes.")

    seed_everything(experiment.seed, verbose=False)
    if parent:
        parent.check_sizes(sizes)
    if continued:
        config, network = continued.config.model_copy(deep=True), deepcopy(continued.network)
    else:
        config = ModelConfig(
            network=architecture.model_dump(mode="json") | {"K": concepts},
            assignment=experiment.assignment.model_dump(mode="json"),
            sizes=sizes,
            text_state=text_state,
        )
        network = config.build_network()
        network.assigner.fit(_training_phrases(splits["train"]))
        if head:
            start_network(network, splits["train"], resnet)
    base = parent if parent and parent.is_trained else None
    if continued and continued.config.classes == classes:
        base = continued.base
    config.classes, config.detail, config.detection = classes, detail, None
    config.storage, config.precision = experiment.storage, experiment.precision
    model = Model(config, network, source, text_file, experiment.device, base if classes else None)
    config.training = {
        "cite_version": version("cite-grounding"),
        "dataset": dataset.name,
        "seed": experiment.seed,
        "init_from": parent and {"weights": parent.weights_digest(), **parent.config.training},
        "departures": _departures(model),
    }
    return model, splits


def _is_built_as(model: Model, architecture: Architecture, experiment: Experiment) -> bool:
    saved = model.config.architecture(), ASSIGNMENTS.build(model.config.assignment)
    wanted = architecture, experiment.assignment
    return [part.model_dump() for part in saved] == [part.model_dump() for part in wanted]


def _open_photos(experiment: Experiment) -> dict[str, Photos]:
    dataset, source = experiment.dataset, experiment.source
    index = open_index(dataset, experiment.cache)
    splits = ["train", "val", *(["test"] * ("test" in index.splits))]
    opened = open_photos(dataset, index, splits, backgrounds=experiment.head is not None)
    if dataset.has_photos:
        leave_out_shared(opened["train"], [opened[split] for split in opened if split != "train"])
        require_photos(dataset, opened)
        # Each finds or downloads its files now, and not after hours of work.
        for part in source.parts.values():
            part.identity()
        if experiment.baseline and Can.SCORE_REGIONS not in source.can:
            experiment.baseline.identity()
    return opened


def _departures(model: Model) -> list[str]:
    return [*model.source.departures(), *model.config.architecture().departures()]


def _categories(photos: Photos) -> Iterator[Sequence[str]]:
    return (phrase.categories for sample in photos.samples for phrase in sample.phrases)


def _training_phrases(split: FeatureSplit) -> TrainingPhrases:
    source = split.phrases.source

    def categorised() -> Iterator[tuple[str, Sequence[str]]]:
        for sample in split.photos.samples:
            for phrase in sample.phrases:
                yield source.canonical(phrase.text), phrase.categories

    def features() -> torch.Tensor:
        texts = sample_corpus(split.photos.samples, source).phrases
        return split.phrases.features(texts[:CLUSTERED_PHRASES]).vectors()

    return TrainingPhrases(categorised, features)
