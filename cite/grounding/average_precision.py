"""COCO's average precision, and precision, recall and the error in counts at a threshold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cite.boxes import HIT_IOU, area, iou, lies_in
from cite.model import Detected, Queries

LOWEST_SCORE = 0.001  # that is decoded for AP
BOXES_A_PHOTO = 300  # besides those that reach the threshold
SIZES = ("small", "medium", "large")  # COCO's: the areas part at 32 x 32 and 96 x 96 pixels
HIT, FALSE_ALARM, NEITHER = 1, 0, -1


class Answered(NamedTuple):
    """One class in one photo."""

    name: str
    targets: np.ndarray  # (T, 4)
    ignored: np.ndarray  # (I, 4)
    boxes: np.ndarray  # (N, 4), best first
    logits: np.ndarray
    scores: np.ndarray
    confident: np.ndarray
    outcomes: np.ndarray  # (N,): HIT, FALSE_ALARM or NEITHER


def judge_instances(queries: Queries, detected: Detected) -> Iterator[list[Answered]]:
    """For each photo, its classes that have an object or a box."""
    photo_of = queries.photo_of.cpu()
    targets, ignored = queries.parts.cpu(), queries.ignored.cpu()
    is_target, is_ignored = area(targets) > 0, area(ignored) > 0
    names = [queries.texts[row] for row in queries.phrase_of.tolist()]
    for photo in range(len(queries.photos)):
        own = detected.select(photo_of[detected.query] == photo)
        ranks = own.scores.argsort(descending=True, stable=True).argsort()
        own = own.select((ranks < BOXES_A_PHOTO) | own.confident)
        labelled = ((photo_of == photo) & is_target.any(1)).nonzero()[:, 0]
        answered = []
        for query in torch.cat([labelled, own.query]).unique().tolist():
            _, boxes, *values = own.select(own.query == query)
            labels = targets[query, is_target[query]], ignored[query, is_ignored[query]]
            arrays = (part.numpy() for part in (*labels, boxes, *values))
            answered.append(Answered(names[query], *arrays, _outcomes(boxes, *labels)))  # type: ignore[call-arg]
        yield answered


def _outcomes(boxes: Tensor, targets: Tensor, ignored: Tensor) -> np.ndarray:
    """As COCO matches: each box in turn takes the nearest object that is still free."""
    outcomes = np.where(lies_in(boxes, ignored).any(1).numpy(), NEITHER, FALSE_ALARM)
    overlaps = iou(boxes, targets).numpy()
    for box in np.flatnonzero((overlaps >= HIT_IOU).any(1)):
        if overlaps[box, nearest := overlaps[box].argmax()] >= HIT_IOU:
            outcomes[box], overlaps[:, nearest] = HIT, 0
    return outcomes


@dataclass
class InstanceTally:
    photos: list[list[Answered]] = field(default_factory=list)

    @property
    def answers(self) -> list[Answered]:
        return [answered for photo in self.photos for answered in photo]

    @property
    def objects(self) -> int:
        return sum(len(answered.targets) for answered in self.answers)

    def judged(self) -> tuple[np.ndarray, np.ndarray]:
        """The logit of each box that counts, and whether it is a hit."""
        logits = np.concatenate([[], *(answered.logits for answered in self.answers)])
        outcomes = np.concatenate([[], *(answered.outcomes for answered in self.answers)])
        return logits[outcomes != NEITHER], outcomes[outcomes != NEITHER] == HIT

    def average_precision(self, spelling: Callable[[str], str] = str) -> dict[str, Any]:
        """A class or a size with no object has no figure, and is left out of the means."""
        names = sorted({answered.name for answered in self.answers if len(answered.targets)})
        precision = self._precision(names)  # (IoUs, recalls, classes, all and each size)
        return {
            "ap": _mean(precision[..., 0]),
            "ap50": _mean(precision[0, ..., 0]),
            "ap_by_size": {size: _mean(precision[..., n]) for n, size in enumerate(SIZES, start=1)},
            "ap_by_class": {
                spelling(name): _mean(precision[:, :, number, 0])
                for number, name in enumerate(names)
            },
        }

    def at_threshold(self) -> dict[str, Any]:
        """At IoU 0.5. `count_error` is a photo's too many and too few, summed over its classes."""
        hits = shown = miscounted = 0
        for answered in self.answers:
            outcomes = answered.outcomes[answered.confident.astype(bool)]
            counted = int((outcomes != NEITHER).sum())
            hits, shown = hits + int((outcomes == HIT).sum()), shown + counted
            miscounted += abs(counted - len(answered.targets))
        return {
            "precision": hits / shown if shown else None,
            "recall": hits / self.objects if self.objects else None,
            "count_error": miscounted / len(self.photos),
        }

    def _precision(self, names: list[str]) -> np.ndarray:
        from faster_coco_eval import COCO, COCOeval_faster

        if not names:
            return np.full((1, 1, 0, 1 + len(SIZES)), -1.0)
        numbers = {name: number for number, name in enumerate(names)}
        truth: list[dict[str, Any]] = []
        found: list[dict[str, Any]] = []
        for photo, answers in enumerate(self.photos):
            for answered in (answered for answered in answers if answered.name in numbers):
                where = {"image_id": photo, "category_id": numbers[answered.name]}
                truth += (where | _entry(box) for box in answered.targets.tolist())
                truth += (where | _entry(box, iscrowd=1) for box in answered.ignored.tolist())
                scored = zip(answered.boxes.tolist(), answered.scores.tolist(), strict=True)
                found += (where | _entry(box, score=score) for box, score in scored)
        lists = {
            "images": [{"id": photo} for photo in range(len(self.photos))],
            "categories": [{"id": number} for number in numbers.values()],
        }
        sides = (
            COCO(lists | {"annotations": [row | {"id": n} for n, row in enumerate(rows, start=1)]})
            for rows in (truth, found)
        )
        evaluation = COCOeval_faster(*sides, "bbox", print_function=lambda *_: None)
        evaluation.params.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
        return np.asarray(evaluation.eval["precision"])[..., 0]


def _entry(box: list[float], **further: float) -> dict[str, Any]:
    x, y, width, height = box[0], box[1], box[2] - box[0], box[3] - box[1]
    return {"bbox": [x, y, width, height], "area": width * height, "iscrowd": 0} | further


def _mean(precision: np.ndarray) -> float | None:
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else None
