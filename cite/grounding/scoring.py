"""Score a model on a split's features: count its hits, and write a prediction for each phrase."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, TextIO

import torch
from torch import Tensor

from cite import ranks
from cite.boxes import best_iou, iou
from cite.datasets import Sample
from cite.features import Can
from cite.grounding.absence import donors, verdicts
from cite.grounding.metrics import RECALL_RANKS, Tally, judge, top_hits, whole_photo_hits
from cite.grounding.routing import Grounded
from cite.grounding.saved import Model
from cite.model import Answers, Queries, decode
from cite.model.zero_shot import ZeroShotNetwork
from cite.pipeline.batches import FeatureSplit
from cite.runtime import progress

EXAMPLES_OF_EACH = 8  # hits and misses
# For a phrase annotated as absent, the model is right in these if it calls the phrase absent.
MODEL_MEASURES = ("accuracy", "any_box", "recall_", "with_caption")
UNANSWERED = {"box": None, "score": None, "presence": None, "iou": 0.0, "correct": False}

type Record = dict[str, Any]


class ScoredBatch(NamedTuple):
    measures: dict[str, Tensor]  # to count
    columns: dict[str, list]  # to write
    verdicts: list[tuple[float, bool]]
    texts: list[str]
    seconds: float


@dataclass
class Scores:
    tally: Tally = field(default_factory=Tally)
    by_origin: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    unknown_words: Counter[str] = field(default_factory=Counter)
    unknown_phrases: int = 0  # those with no known word
    seconds: float = 0.0  # in the network
    presence: list[tuple[Any, bool]] = field(default_factory=list)  # for `measure_absence`
    examples: dict[bool, list[tuple[Sample, Record]]] = field(
        default_factory=lambda: {True: [], False: []}
    )

    def count(self, sample: Sample, measures: dict[str, list]) -> None:
        self.tally.add(sample, measures)
        if sample.origin:
            self.by_origin[sample.origin].add(sample, measures)

    def keep_example(self, sample: Sample, records: Sequence[Record]) -> None:
        record = records[sum(map(len, self.examples.values())) % len(records)]
        if len(shown := self.examples[record["correct"]]) < EXAMPLES_OF_EACH:
            shown.append((sample, record))


def score_split(
    model: Model, split: FeatureSplit, detector: FeatureSplit | None, predictions: TextIO
) -> Scores:
    """Every rank scores some of the batches, and counts them all.

    `detector` holds the same phrases with the features on which the zero-shot baseline answers.
    """

    def score(places: list[int]) -> ScoredBatch:
        queries = split.queries(places)
        started = time.perf_counter()
        grounded = Grounded.of(model, queries)
        answers = grounded.answers(max(RECALL_RANKS))
        seconds = time.perf_counter() - started
        absent = [not phrase.boxes for sample in split.samples(places) for phrase in sample.phrases]
        measures, columns = _measure(model, queries, grounded, answers, torch.tensor(absent))
        if detector:
            detected = queries if detector is split else detector.queries(places)
            whole = replace(detected, photos=[photo.untiled() for photo in detected.photos])
            measures["detector"] = top_hits(decode(ZeroShotNetwork()(whole)), queries.targets)
        texts = [queries.texts[row] for row in queries.phrase_of.tolist()]
        return ScoredBatch(measures, columns, verdicts(answers), texts, seconds)

    scores, judged = Scores(), donors(split)
    batches = list(split.scoring_batches())
    label = f"Scoring {split.photos.split}"
    scored = progress(ranks.map_shared(score, batches), label, "batch", len(batches))
    for batch, places in zip(scored, batches, strict=True):
        scores.seconds += batch.seconds
        for text, count in Counter(batch.texts).items():
            unknown = model.general.unread_words(text)
            scores.unknown_words.update(unknown * count)
            scores.unknown_phrases += count * (len(unknown) == len(text.split()))
        measures = {name: values.tolist() for name, values in batch.measures.items()}
        rows = (
            dict(zip(batch.columns, r, strict=True))
            for r in zip(*batch.columns.values(), strict=True)
        )
        start = 0
        for place, sample in zip(places, split.samples(places), strict=True):
            own = slice(start, start := start + len(sample.phrases))
            scores.count(sample, {name: values[own] for name, values in measures.items()})
            if place in judged:
                present = (bool(phrase.boxes) for phrase in sample.phrases)
                scores.presence += zip(batch.verdicts[own], present, strict=True)
            records = list(_records(sample, list(islice(rows, len(sample.phrases)))))
            predictions.writelines(json.dumps(record) + "\n" for record in records)
            scores.keep_example(sample, records)

    for sample in split.photos.unreadable:
        scores.count(sample, {"accuracy": [False] * len(sample.phrases)})
        unanswered = _records(sample, [UNANSWERED] * len(sample.phrases))
        predictions.writelines(json.dumps(record) + "\n" for record in unanswered)
    return scores


def _measure(
    model: Model, queries: Queries, grounded: Grounded, answers: Answers, absent: Tensor
) -> tuple[dict[str, Tensor], dict[str, list]]:
    def describe(answers: Answers, suffix: str = "") -> dict[str, list]:
        return {
            f"box{suffix}": answers.boxes[:, 0].tolist(),
            f"score{suffix}": answers.scores[:, 0].tolist(),
            f"iou{suffix}": best_iou(answers.boxes[:, :1], queries.targets)[:, 0].tolist(),
        }

    measures, columns = judge(queries, answers), describe(answers)
    columns["presence"] = answers.presence.tolist()
    if Can.ENCODE_PHOTOS in model.source.can:
        measures["whole_photo"] = whole_photo_hits(queries)
    if model.reads_captions:
        captioned = grounded.answers(captions=True) if any(queries.captions) else answers
        measures["with_caption"] = top_hits(captioned, queries.targets)
        if any(queries.captions):
            columns |= describe(captioned, "_with_caption")

    for name in measures:
        if name.startswith(MODEL_MEASURES):
            measures[name] = measures[name] | (absent & ~answers.present)
    measures["oracle"] |= absent
    weights = grounded.of_each(Model.concept_weights).double().round(decimals=4)
    return measures, columns | {
        "correct": measures["accuracy"].tolist(),
        "concept_weights": weights.tolist(),
    }


def _records(sample: Sample, rows: Sequence[Record]) -> Iterator[Record]:
    for phrase, row in zip(sample.phrases, rows, strict=True):
        record = {"image": sample.id, "phrase": phrase.text, **row, "target": None}
        if sample.origin:
            record["dataset"] = sample.origin
        if phrase.targets:
            record["target"] = phrase.targets[0]
        if len(phrase.targets) > 1:
            record["targets"] = phrase.targets
            if row["box"]:
                overlaps = iou(torch.tensor([row["box"]]), torch.tensor(phrase.targets))
                record["target"] = phrase.targets[int(overlaps.argmax())]
        yield record | {"categories": phrase.categories, "caption": phrase.caption or None}
