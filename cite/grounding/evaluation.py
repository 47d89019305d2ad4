"""Evaluate a saved model on a data set, and write the metrics, the predictions and a picture."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from cite import ranks
from cite.datasets import Dataset, Sample
from cite.drawing import HIT, MISS, TARGET, Mark, draw_sheet, save_picture
from cite.errors import CiteError
from cite.features import Can, FeatureSource
from cite.grounding.absence import measure_absence
from cite.grounding.detection import Detections
from cite.grounding.routing import detail_for, readers
from cite.grounding.run_folder import EXAMPLES, METRICS, PREDICTIONS
from cite.grounding.saved import Model, chosen_precisions
from cite.grounding.scoring import Record, Scores, score_split
from cite.images import read_photo
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.cache import Cache, Storage
from cite.pipeline.classes import class_names
from cite.pipeline.index import Index, open_index
from cite.pipeline.photos import leave_out_trained
from cite.pipeline.phrase_store import RecentPhrases
from cite.pipeline.splits import join_features, open_photos, require_fit
from cite.storage import replacing, write_json


@dataclass
class Evaluation:
    model: Model
    dataset: Dataset
    cache: Cache
    storage: Storage
    baseline: FeatureSource | None = None  # the detector to compare with, if the model has none

    def write(
        self, split: str, folder: Path, extra: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        model, dataset = self.model, self.dataset
        require_fit(dataset, model.source)
        if split in dataset.splits_with_answers:
            raise CiteError(
                f"The {split} file's boxes include the right answers. Use another split."
            )
        index = open_index(dataset, self.cache)
        path = replacing(folder / PREDICTIONS) if ranks.is_main() else nullcontext(Path(os.devnull))
        with (
            path as partial,
            partial.open("w", encoding="utf-8") as file,
            model.network.remembering(),
        ):
            features, scores, detections = self._score(index, split, file)
            photos = features.photos
            metrics = {"split": split, **scores.tally.summary(), **detections.summary()}
            if scores.by_origin:
                metrics["by_dataset"] = self._by_dataset(index, split, scores, detections)
            metrics["absence"] = measure_absence(model, features, scores.presence)
        metrics |= {
            "unknown_words": {
                "occurrences": scores.unknown_words.total(),
                "phrases_with_no_known_word": scores.unknown_phrases,
                "commonest": [word for word, _ in scores.unknown_words.most_common(20)],
            },
            "trained_on_images": photos.shared_images,
            "skipped_images": photos.skipped_images,
            "skipped_phrases": photos.skipped_phrases,
            "unreadable_images": [sample.id for sample in photos.unreadable],
            "faulty_boxes": dict(photos.faulty_boxes),
            "annotation_notes": index.notes,
            "parameters": sum(weight.numel() for weight in model.network.parameters()),
            "scoring_seconds": scores.seconds,
            "precision": chosen_precisions(model.source, model.config.precision, model.device),
            "departures": model.config.training.get("departures", []),
            **(extra or {}),
        }
        if dataset.has_photos and ranks.is_main():
            answered = starmap(_marked, scores.examples[True] + scores.examples[False])
            shown = detections.examples() if model.config.classes else []
            draw_examples(dataset, shown or answered, folder / EXAMPLES)
        ranks.on_main(lambda: write_json(folder / METRICS, metrics))
        return metrics

    def _score(
        self, index: Index, split: str, predictions: TextIO
    ) -> tuple[FeatureSplit, Scores, Detections]:
        model, dataset, stored = self.model, self.dataset, (self.cache, self.storage)
        opened = open_photos(dataset, index, [split], backgrounds=True)
        leave_out_trained(opened[split], model.trained_on)
        names = {}
        if any(sample.exhaustive for sample in opened[split].samples):
            every = (sample for samples in index.splits.values() for sample in samples)
            names = class_names(dataset, (sample for sample in every if sample.exhaustive))
        texts = [model.source.canonical(name) for own in names.values() for name in own]
        found = readers(model, texts, RecentPhrases(model.source).features, detecting=True)
        detail = model.whole_detail | detail_for(found, detecting=True)
        state = model.config.text_state
        whole = join_features(dataset, opened, model.source, state, *stored, detail=detail)[split]
        model.check_sizes(whole.feature_sizes())
        features, detector = whole.with_phrases(), None
        if Can.SCORE_REGIONS in model.source.can:
            detector = features
        elif self.baseline and dataset.has_photos:
            same = {split: replace(features.photos, unreadable=[])}
            detector = join_features(dataset, same, self.baseline, "", *stored)[split]
        scores = score_split(model, features, detector, predictions)
        return features, scores, Detections.of(model, whole, names, found)

    def _by_dataset(
        self, index: Index, split: str, scores: Scores, detections: Detections
    ) -> dict[str, Any]:
        """A mixture's part without a test split gets its figure on val, labelled so."""

        def summaries(on: str, scores: Scores, detections: Detections) -> dict[str, Any]:
            return {
                origin: {"split": on, **tally.summary(), **detections.summary(origin)}
                for origin, tally in scores.by_origin.items()
            }

        figures = summaries(split, scores, detections)
        val = index.splits.get("val") if split == "test" else None
        found = val.places_by_origin() if val else {}
        if val and (places := [found[origin] for origin in found if origin not in figures]):
            rest = Index(index.splits | {"val": val.select(np.concatenate(places))}, {})
            with Path(os.devnull).open("w", encoding="utf-8") as nowhere:
                figures |= summaries("val", *self._score(rest, "val", nowhere)[1:])
        return figures


def _marked(sample: Sample, record: Record) -> tuple[Sample, list[Mark]]:
    """Hits in green, misses in red, the target in white."""
    marks = [Mark(record["target"], "", TARGET)] if record["target"] else []
    colour = HIT if record["correct"] else MISS
    return sample, [*marks, Mark(record["box"], record["phrase"], colour)]


def draw_examples(
    dataset: Dataset, examples: Iterable[tuple[Sample, list[Mark]]], path: Path
) -> None:
    def tile(sample: Sample, marks: list[Mark]) -> tuple[Any, list[Mark]]:
        photo = read_photo(dataset.photo_path(sample))
        return photo.resize(sample.size or photo.size), marks

    save_picture(draw_sheet(starmap(tile, examples)), path)
