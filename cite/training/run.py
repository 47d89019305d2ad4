"""One run, from photos and annotations to a saved model and its test accuracy."""

import logging
from itertools import chain
from pathlib import Path
from typing import Any

from lightning import Trainer

from cite import ranks
from cite.grounding.absence import calibrate
from cite.grounding.detection import calibrate_detection
from cite.grounding.evaluation import Evaluation
from cite.grounding.run_folder import CHECKPOINT, MODEL, TUNED_BACKBONE
from cite.grounding.saved import Model, load_model
from cite.model import BoxCalibration, Calibration
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.classes import Classes, asking_classes
from cite.pipeline.splits import join_features
from cite.training.checkpoints import TrainingData, data_changed, go_on_as_begun
from cite.training.data import GroundingData, epoch_shares
from cite.training.end_to_end import EndToEnd, with_pixels
from cite.training.fit import build_trainer, fit
from cite.training.preparation import Prepared, departures_of, prepare
from cite.training.schedule import Schedule
from cite.training.settings import Experiment

log = logging.getLogger(__name__)

SUMMARY = ("epochs", "best_epoch", "val_accuracy", "train_images", "train_phrases")


def train(experiment: Experiment, folder: Path) -> dict[str, Any]:
    """Train, save the best model on val in `folder`, and return that saved model's metrics.

    A run that was stopped continues from its checkpoint, or from its saved model.
    """
    was_saved = ranks.on_main((folder / MODEL).exists)
    if not was_saved:
        go_on_as_begun(experiment, folder / CHECKPOINT)
    trainer, schedule = build_trainer(experiment, folder)
    prepared = prepare(experiment)
    splits = prepared.splits
    if not was_saved:
        _fit_and_save(trainer, schedule, experiment, prepared, folder)

    # From the saved folder, by the code of evaluate.py: what is reported is what was saved.
    model = load_model(folder / MODEL, experiment.cache.runtime(experiment.device))
    recorded = was_saved and model.config.training.get("data")  # models up to 0.5 do not say
    if recorded and recorded != TrainingData(splits["train"].photos, splits["val"].photos).digest:
        raise data_changed(folder / MODEL)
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
    trainer: Trainer, schedule: Schedule, experiment: Experiment, prepared: Prepared, folder: Path
) -> None:
    model, splits, lessons = prepared
    train, val, dataset = splits["train"], splits["val"], experiment.dataset
    classes = len(model.config.classes)
    of_head = "1 class" if classes == 1 else f"{classes:,} classes"
    taught = of_head if experiment.head else f"{train.phrase_count:,} phrases"
    log.info(f"Training on {taught} in {len(train):,} photos")
    if classes and not experiment.head:
        log.info(
            f"{classes} distinct phrases are too few to learn a language from, "
            "so the model will answer all other phrases as before."
        )
    criterion = model.config.architecture().criterion(model.network.assigner)
    parent = experiment.parent
    is_trained = bool(parent and parent.config.network == model.config.network)
    if rate := experiment.optimisation.backbone_lr:
        backbone = model.source.backbone()
        whole = EndToEnd(model.network, backbone, rate)
        train, shown = (with_pixels(backbone, dataset, split) for split in (train, val))
        data = GroundingData(train, shown, experiment, lessons)
        fit(trainer, schedule, experiment, whole, criterion, data, is_trained)
        ranks.on_main(lambda: whole.save_backbone(folder / TUNED_BACKBONE))
        model.source = model.source.with_backbone(folder / TUNED_BACKBONE)
        model.config.training["departures"] = departures_of(model)
        state, stored = model.config.text_state, (experiment.cache, experiment.storage)
        val = join_features(dataset, {"val": val.photos}, model.source, state, *stored)["val"]
    else:
        data = GroundingData(train, val, experiment, lessons)
        fit(trainer, schedule, experiment, model.network, criterion, data, is_trained)

    _calibrate(model, val, lessons.classes if lessons else {}, detects=experiment.head is not None)
    best = schedule.best_accuracy if schedule.best_weights else None
    phrases = round(sum(share.phrases for share in epoch_shares(dataset, train.photos.samples)))
    figures = (schedule.epochs, schedule.best_epoch, best, len(train), phrases)
    model.config.training |= dict(zip(SUMMARY, figures, strict=True), data=data.identity.digest)
    if experiment.head:
        model.config.training |= {"val_accuracy": None, "val_ap": best}
    ranks.on_main(lambda: model.save(folder / MODEL))


def _calibrate(model: Model, val: FeatureSplit, listed: Classes, detects: bool) -> None:
    """`listed` are the classes from which a network for free text has learned to detect.

    Where val has no absent phrase, a phrase is present if one of its boxes is confident.
    """
    config = model.config
    names = dict.fromkeys(val.photos.samples.origins, config.classes) if config.classes else listed
    if names and len(asked := val if detects else asking_classes(val, names)):
        config.detection, config.calibration = BoxCalibration(), Calibration()
        config.detected = None if config.classes else [*dict.fromkeys(chain(*listed.values()))]
        config.detection = calibrate_detection(model, asked)
    presence = None if detects else calibrate(model, val)
    of_boxes = config.detection.model_dump(exclude={"gap", "first"}) if config.detection else {}
    config.calibration = presence or Calibration(**of_boxes)
