"""Score a saved model on a split, and write the metrics, the predictions and a picture."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor
from tqdm import tqdm

from cite.boxes import best_iou, iou
from cite.datasets import Dataset, Phrase, Sample
from cite.datasets.hdf5 import Hdf5
from cite.drawing import HIT, MISS, TARGET, Mark, draw_sheet, save_picture
from cite.errors import CiteError
from cite.grounding.absence import measure_absence
from cite.grounding.baseline import detector_answers, detector_split
from cite.grounding.metrics import Tally, judge, top_hits
from cite.grounding.saved import Model
from cite.images import read_photo
from cite.model import Answers, Queries
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.cache import Cache, Storage
from cite.pipeline.index import open_index
from cite.pipeline.splits import join_features, open_photos
from cite.storage import replacing, write_json

METRICS, PREDICTIONS, EXAMPLES = "metrics.json", "predictions.jsonl", "examples.png"
EXAMPLE_PHOTOS = 12
# For a phrase annotated as absent, the model is right in these if it scores under the threshold.
MODEL_MEASURES = ("accuracy", "any_box", "recall_", "with_caption")

Record = dict[str, Any]


@dataclass
class Scores:
    tally: Tally = field(default_factory=Tally)
    unknown_words: Counter[str] = field(default_factory=Counter)
    unknown_phrases: int = 0  # those with no known word
    captioned: bool = False
    examples: list[tuple[Sample, Record]] = field(default_factory=list)


def evaluate(
    model: Model,
    dataset: Dataset,
    split: str,
    folder: Path,
    cache: Cache,
    storage: Storage,
    baseline: Mapping[str, Any] | None,
    extra: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`baseline` is the detector to compare with, where the model is not built on one."""
    if isinstance(dataset, Hdf5) and split == "train":
        raise CiteError("The train file's boxes include the right answers. Use split=val or test.")
    index = open_index(dataset, cache)
    opened = open_photos(dataset, index, [split])
    features = join_features(
        dataset, opened, model.encoders, model.config.text_state, cache, storage
    )[split]
    check_sizes(model, features)
    photos = features.photos
    detector = None
    if model.encoders and model.encoders.regions is None:
        detector = features
    elif model.encoders and baseline:
        detector = detector_split(dataset, photos, baseline, cache, storage, model.device)

    with replacing(folder / PREDICTIONS) as partial, partial.open("w", encoding="utf-8") as file:
        scores = score_split(model, features, detector, file)
    metrics = {"split": split, **scores.tally.summary()}
    if not scores.captioned:
        metrics.pop("accuracy_with_caption", None)
    metrics |= {
        "absence": measure_absence(model, features),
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
        "departures": model.config.training.get("departures", []),
        **(extra or {}),
    }
    if model.encoders:
        draw_examples(dataset, scores.examples, folder / EXAMPLES)
    write_json(folder / METRICS, metrics)
    return metrics


def check_sizes(model: Model, split: FeatureSplit) -> None:
    found, wanted = split.feature_sizes(), (model.config.region_size, model.config.phrase_size)
    if found != wanted:
        raise CiteError(
            f"The model takes {wanted} region and phrase values; this data has {found}."
        )


def score_split(
    model: Model, split: FeatureSplit, detector: FeatureSplit | None, predictions: TextIO
) -> Scores:
    scores = Scores()
    batches = list(split.scoring_batches())
    for places in tqdm(batches, f"Scoring {split.photos.split}", unit="batch", delay=3):
        samples, queries = split.samples(places), split.queries(places)
        phrases = [phrase for sample in samples for phrase in sample.phrases]
        measures, columns = _measure(model, queries, phrases)
        if detector:
            detected = queries if detector is split else detector.queries(places)
            measures["detector"] = top_hits(detector_answers(detected), queries.targets)
        scores.tally.add(samples, measures)
        scores.captioned |= any(queries.captions)

        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        for sample in samples:
            records = list(_records(sample, rows))
            predictions.writelines(json.dumps(record) + "\n" for record in records)
            if len(scores.examples) < EXAMPLE_PHOTOS:
                scores.examples.append((sample, records[len(scores.examples) % len(records)]))
        for text, count in zip(queries.texts, queries.phrase_of.bincount().tolist(), strict=True):
            unknown = split.phrases.unknown_words(text)
            scores.unknown_words.update(unknown * count)
            scores.unknown_phrases += count * (len(unknown) == len(text.split()))

    for sample in split.photos.unreadable:
        scores.tally.add_misses(sample)
        unanswered = [{"box": None, "score": None, "iou": 0.0, "correct": False}] * len(
            sample.phrases
        )
        predictions.writelines(json.dumps(row) + "\n" for row in _records(sample, iter(unanswered)))
    return scores


def _measure(
    model: Model, queries: Queries, phrases: Sequence[Phrase]
) -> tuple[dict[str, Tensor], dict[str, list]]:
    """The measures to count, and the columns to write."""

    def describe(answers: Answers, suffix: str = "") -> dict[str, list]:
        boxes, logits = answers.best()
        return {
            f"box{suffix}": boxes[:, 0].tolist(),
            f"score{suffix}": model.config.calibration.scores(logits[:, 0]).tolist(),
            f"iou{suffix}": best_iou(boxes, queries.targets)[:, 0].tolist(),
        }

    answers = model.answer(queries)
    measures, columns = judge(queries, answers), describe(answers)
    if model.network.reads_captions:
        if any(queries.captions):
            answers = model.answer(queries, with_captions=True)
            columns |= describe(answers, "_with_caption")
        measures["with_caption"] = top_hits(answers, queries.targets)

    absent = torch.tensor([not phrase.boxes for phrase in phrases])
    rejected = absent & (torch.tensor(columns["score"]) < model.config.calibration.threshold)
    for name in measures:
        if name.startswith(MODEL_MEASURES):
            measures[name] = measures[name] | rejected
    measures["oracle"] |= absent
    return measures, columns | {"correct": measures["accuracy"].tolist()}


def _records(sample: Sample, rows: Iterator[Record]) -> Iterator[Record]:
    for phrase, row in zip(sample.phrases, rows, strict=False):
        record = {"image": sample.id, "phrase": phrase.text, **row, "target": None}
        if phrase.targets:
            record["target"] = phrase.targets[0]
        if len(phrase.targets) > 1:
            record["targets"] = phrase.targets
            if row["box"]:
                overlaps = iou(torch.tensor([row["box"]]), torch.tensor(phrase.targets))
                record["target"] = phrase.targets[int(overlaps.argmax())]
        yield record | {"categories": phrase.categories, "caption": phrase.caption or None}


def draw_examples(dataset: Dataset, examples: list[tuple[Sample, Record]], path: Path) -> None:
    """A phrase of each of the first photos: hits in green, misses in red, the target in white."""

    def tile(sample: Sample, record: Record) -> tuple[Any, list[Mark]]:
        photo = read_photo(dataset.photo_path(sample))
        marks = [Mark(record["target"], "", TARGET)] if record["target"] else []
        marks.append(Mark(record["box"], record["phrase"], HIT if record["correct"] else MISS))
        return photo.resize(sample.size or photo.size), marks

    save_picture(draw_sheet(tile(*example) for example in examples), path)
