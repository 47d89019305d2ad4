"""Score a saved model on a split, and write the metrics, the predictions and a picture."""

import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from cite import ranks
from cite.boxes import best_iou, iou
from cite.datasets import Dataset, Phrase, Sample
from cite.datasets.hdf5 import Hdf5
from cite.drawing import HIT, MISS, TARGET, Mark, draw_sheet, save_picture
from cite.errors import CiteError
from cite.grounding.absence import MAX_PHOTOS, measure_absence
from cite.grounding.baseline import detector_answers, detector_split
from cite.grounding.metrics import Tally, judge, top_hits
from cite.grounding.run_folder import EXAMPLES, METRICS, PREDICTIONS
from cite.grounding.saved import Model
from cite.images import read_photo
from cite.model import Answers, Queries
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.cache import Cache, Storage
from cite.pipeline.index import open_index
from cite.pipeline.splits import join_features, open_photos
from cite.runtime import progress
from cite.storage import replacing, write_json

EXAMPLES_OF_EACH = 8  # hits and misses
# For a phrase annotated as absent, the model is right in these if it scores under the threshold.
MODEL_MEASURES = ("accuracy", "any_box", "recall_", "with_caption")

Record = dict[str, Any]


@dataclass
class Scores:
    tally: Tally = field(default_factory=Tally)
    unknown_words: Counter[str] = field(default_factory=Counter)
    unknown_phrases: int = 0  # those with no known word
    captioned: bool = False
    seconds: float = 0.0  # in the network
    presence: list[tuple[float, bool]] = field(default_factory=list)  # for `measure_absence`
    examples: dict[bool, list[tuple[Sample, Record]]] = field(
        default_factory=lambda: {True: [], False: []}
    )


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

    target = replacing(folder / PREDICTIONS) if ranks.is_main() else nullcontext(Path(os.devnull))
    with target as partial, partial.open("w", encoding="utf-8") as file:
        scores = score_split(model, features, detector, file)
    metrics = {"split": split, **scores.tally.summary()}
    if not scores.captioned:
        metrics.pop("accuracy_with_caption", None)
    metrics |= {
        "absence": measure_absence(model, features, scores.presence),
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
        "departures": model.config.training.get("departures", []),
        **(extra or {}),
    }
    if model.encoders and ranks.is_main():
        draw_examples(dataset, scores.examples[True] + scores.examples[False], folder / EXAMPLES)
    ranks.on_main(lambda: write_json(folder / METRICS, metrics))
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
    """Every rank scores some of the batches, and counts them all."""

    def score(places: list[int]) -> tuple[dict[str, Tensor], dict[str, list], float]:
        queries = split.queries(places)
        started = time.perf_counter()
        answers = model.answer(queries)
        seconds = time.perf_counter() - started
        phrases = [phrase for sample in split.samples(places) for phrase in sample.phrases]
        measures, columns = _measure(model, queries, answers, phrases)
        if detector:
            detected = queries if detector is split else detector.queries(places)
            measures["detector"] = top_hits(detector_answers(detected), queries.targets)
        columns["logit"] = answers.logits.amax(1).tolist()
        columns["text"] = [queries.texts[row] for row in queries.phrase_of.tolist()]
        return measures, columns, seconds

    scores = Scores()
    batches = list(split.scoring_batches())
    label = f"Scoring {split.photos.split}"
    scored = progress(ranks.map_shared(score, batches), label, "batch", len(batches))
    for (measures, columns, seconds), places in zip(scored, batches, strict=True):
        samples = split.samples(places)
        phrases = [phrase for sample in samples for phrase in sample.phrases]
        scores.tally.add(samples, measures)
        scores.seconds += seconds
        scores.captioned |= any(phrase.caption for phrase in phrases)
        logits, texts = columns.pop("logit"), columns.pop("text")
        if places[0] < MAX_PHOTOS:
            scores.presence += zip(logits, (bool(phrase.boxes) for phrase in phrases), strict=True)
        for text, count in Counter(texts).items():
            unknown = split.phrases.unknown_words(text)
            scores.unknown_words.update(unknown * count)
            scores.unknown_phrases += count * (len(unknown) == len(text.split()))

        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        for sample in samples:
            records = list(_records(sample, rows))
            predictions.writelines(json.dumps(record) + "\n" for record in records)
            record = records[len(scores.examples[True] + scores.examples[False]) % len(records)]
            if len(shown := scores.examples[record["correct"]]) < EXAMPLES_OF_EACH:
                shown.append((sample, record))

    for sample in split.photos.unreadable:
        scores.tally.add_misses(sample)
        unanswered = [{"box": None, "score": None, "iou": 0.0, "correct": False}] * len(
            sample.phrases
        )
        predictions.writelines(json.dumps(row) + "\n" for row in _records(sample, iter(unanswered)))
    return scores


def _measure(
    model: Model, queries: Queries, answers: Answers, phrases: Sequence[Phrase]
) -> tuple[dict[str, Tensor], dict[str, list]]:
    """The measures to count, and the columns to write."""

    def describe(answers: Answers, suffix: str = "") -> dict[str, list]:
        boxes, logits = answers.best()
        return {
            f"box{suffix}": boxes[:, 0].tolist(),
            f"score{suffix}": model.config.calibration.scores(logits[:, 0]).tolist(),
            f"iou{suffix}": best_iou(boxes, queries.targets)[:, 0].tolist(),
        }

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
    weights = model.concept_weights(queries).double().round(decimals=4)
    return measures, columns | {
        "correct": measures["accuracy"].tolist(),
        "concept_weights": weights.tolist(),
    }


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
    """Hits in green, misses in red, the target in white."""

    def tile(sample: Sample, record: Record) -> tuple[Any, list[Mark]]:
        photo = read_photo(dataset.photo_path(sample))
        marks = [Mark(record["target"], "", TARGET)] if record["target"] else []
        marks.append(Mark(record["box"], record["phrase"], HIT if record["correct"] else MISS))
        return photo.resize(sample.size or photo.size), marks

    save_picture(draw_sheet(tile(*example) for example in examples), path)
