"""Evaluate a saved model on a data set, and write the metrics, the predictions and a picture."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from cite import ranks
from cite.datasets import Dataset, Sample
from cite.drawing import HIT, MISS, TARGET, Mark, draw_sheet, save_picture
from cite.errors import CiteError
from cite.features import Can, FeatureSource
from cite.grounding.absence import measure_absence
from cite.grounding.run_folder import EXAMPLES, METRICS, PREDICTIONS
from cite.grounding.saved import Model
from cite.grounding.scoring import Record, Scores, score_split
from cite.images import read_photo
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.cache import Cache, Storage
from cite.pipeline.index import Index, open_index
from cite.pipeline.splits import join_features, open_photos, require_fit
from cite.runtime import choose_precision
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
        with path as partial, partial.open("w", encoding="utf-8") as file:
            features, scores = self._score(index, split, file)
            photos = features.photos
            metrics = {"split": split, **scores.tally.summary()}
            if scores.by_origin:
                metrics["by_dataset"] = self._by_dataset(index, split, scores)
            metrics["absence"] = measure_absence(model, features, scores.presence)
        metrics |= {
            "unknown_words": {
                "occurrences": scores.unknown_words.total(),
                "phrases_with_no_known_word": scores.unknown_phrases,
                "commonest": [word for word, _ in scores.unknown_words.most_common(20)],
            },
            "skipped_images": photos.skipped_images,
            "skipped_phrases": photos.skipped_phrases,
            "unreadable_images": [sample.id for sample in photos.unreadable],
            "faulty_boxes": dict(photos.faulty_boxes),
            "annotation_notes": index.notes,
            "parameters": sum(weight.numel() for weight in model.network.parameters()),
            "scoring_seconds": scores.seconds,
            "precision": self._precision(),
            "departures": model.config.training.get("departures", []),
            **(extra or {}),
        }
        if dataset.has_photos and ranks.is_main():
            draw_examples(
                dataset, scores.examples[True] + scores.examples[False], folder / EXAMPLES
            )
        ranks.on_main(lambda: write_json(folder / METRICS, metrics))
        return metrics

    def _score(self, index: Index, split: str, predictions: TextIO) -> tuple[FeatureSplit, Scores]:
        model, dataset, stored = self.model, self.dataset, (self.cache, self.storage)
        opened = open_photos(dataset, index, [split])
        features = join_features(dataset, opened, model.source, model.config.text_state, *stored)
        model.check_sizes(features[split].feature_sizes())
        detector = features if Can.SCORE_REGIONS in model.source.can else {}
        if self.baseline and dataset.has_photos and not detector:
            same = {split: replace(opened[split], unreadable=[])}
            detector = join_features(dataset, same, self.baseline, "", *stored)
        return features[split], score_split(
            model, features[split], detector.get(split), predictions
        )

    def _by_dataset(self, index: Index, split: str, scores: Scores) -> dict[str, Any]:
        """A mixture's part without a test split gets its figure on val, labelled so."""
        tallies = {origin: (split, tally) for origin, tally in scores.by_origin.items()}
        val = index.splits.get("val") if split == "test" else None
        found = val.places_by_origin() if val else {}
        if val and (places := [found[origin] for origin in found if origin not in tallies]):
            rest = Index({"val": val.select(np.concatenate(places))}, {})
            with Path(os.devnull).open("w", encoding="utf-8") as nowhere:
                on_val = self._score(rest, "val", nowhere)[1].by_origin
            tallies |= {origin: ("val", tally) for origin, tally in on_val.items()}
        return {name: {"split": on, **tally.summary()} for name, (on, tally) in tallies.items()}

    def _precision(self) -> dict[str, str]:
        """What `auto` came to."""
        parts = self.model.source.parts.items()
        encoders = {group: chosen for group, part in parts if (chosen := part.chosen_precision())}
        return {
            **encoders,
            "network": choose_precision(self.model.config.precision, self.model.device),
        }


def draw_examples(dataset: Dataset, examples: list[tuple[Sample, Record]], path: Path) -> None:
    """Hits in green, misses in red, the target in white."""

    def tile(sample: Sample, record: Record) -> tuple[Any, list[Mark]]:
        photo = read_photo(dataset.photo_path(sample))
        marks = [Mark(record["target"], "", TARGET)] if record["target"] else []
        marks.append(Mark(record["box"], record["phrase"], HIT if record["correct"] else MISS))
        return photo.resize(sample.size or photo.size), marks

    save_picture(draw_sheet(tile(*example) for example in examples), path)
