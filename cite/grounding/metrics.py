"""Accuracy and its companions, counted a batch at a time."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cite.bootstrap import interval, resampled_shares, wilson_interval
from cite.boxes import HIT_IOU, best_iou
from cite.datasets import Sample
from cite.model import Answers, Queries

FEW_PHOTOS = 10
RECALL_RANKS = (1, 5, 10)
SCORE_BINS, CONFIDENT_BINS = 10, 2  # so a score of 0.8 or more is confident


def top_hits(answers: Answers, targets: Tensor) -> Tensor:
    return best_iou(answers.boxes[:, :1], targets)[:, 0] >= HIT_IOU


def whole_photo_hits(queries: Queries) -> Tensor:
    whole = queries.frames() * torch.tensor([0, 0, 1, 1])
    return best_iou(whole, queries.targets)[:, 0] >= HIT_IOU


def judge(queries: Queries, answers: Answers) -> dict[str, Tensor]:
    """Each measure's value for each query: 1 for a hit."""
    hits = (best_iou(answers.boxes, queries.targets) >= HIT_IOU) & answers.found
    proposals, counts = queries.proposals()
    covering = (best_iou(proposals, queries.targets) >= HIT_IOU).sum(1)
    return {
        "accuracy": hits[:, 0],
        "box_hit": hits[:, 0],  # also for an absent phrase, whose box is never right
        "score": answers.scores[:, 0],
        "any_box": top_hits(answers, queries.parts),
        **{f"recall_{rank}": hits[:, :rank].any(1) for rank in RECALL_RANKS},
        "oracle": covering > 0,
        "random_proposal": covering / counts,
    }


@dataclass
class Tally:
    totals: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    phrases: list[int] = field(default_factory=list)  # for each photo
    hits: list[int] = field(default_factory=list)  # for each photo
    category_phrases: Counter[str] = field(default_factory=Counter)
    category_hits: Counter[str] = field(default_factory=Counter)
    captioned: bool = False
    # By score: the number of answers, the sum of their scores, and their hits.
    bins: np.ndarray = field(default_factory=lambda: np.zeros((SCORE_BINS, 3)))

    def add(self, sample: Sample, measures: Mapping[str, Sequence[float]]) -> None:
        for name, values in measures.items():
            self.totals[name] += sum(values)
        for score, hit in zip(measures.get("score", ()), measures.get("box_hit", ()), strict=True):
            self.bins[min(int(score * SCORE_BINS), SCORE_BINS - 1)] += 1, score, hit
        self.phrases.append(len(sample.phrases))
        self.hits.append(int(sum(measures["accuracy"])))
        for phrase, hit in zip(sample.phrases, measures["accuracy"], strict=True):
            self.captioned |= bool(phrase.caption)
            for category in set(phrase.categories):
                self.category_phrases[category] += 1
                self.category_hits[category] += int(hit)

    def share(self, measure: str) -> float:
        return self.totals.get(measure, 0) / sum(self.phrases)

    def summary(self) -> dict[str, Any]:
        baselines = [
            name for name in ("detector", "whole_photo", "random_proposal") if name in self.totals
        ]
        summary = {
            "images": len(self.phrases),
            "phrases": sum(self.phrases),
            "accuracy": self.share("accuracy"),
            "accuracy_ci95": bootstrap_interval(np.array(self.hits), np.array(self.phrases)),
            "recall_at": {str(rank): self.share(f"recall_{rank}") for rank in RECALL_RANKS},
            "oracle_recall": self.share("oracle"),
            "any_box_accuracy": self.share("any_box"),
            "baselines": {name: self.share(name) for name in baselines},
            "calibration": reliability(self.bins),
            "by_category": {
                category: {"phrases": count, "accuracy": self.category_hits[category] / count}
                for category, count in sorted(self.category_phrases.items())
            },
        }
        if self.captioned and "with_caption" in self.totals:
            summary["accuracy_with_caption"] = self.share("with_caption")
        return summary


def reliability(bins: np.ndarray) -> dict[str, Any]:
    """How well `score` foretells a hit. `error` is the expected calibration error."""
    answers, scores, hits = bins.T
    confident, _, right = bins[-CONFIDENT_BINS:].sum(0).tolist()
    return {
        "error": float(abs(scores - hits).sum() / max(1, answers.sum())),
        "confident_answers": int(confident),
        "confident_accuracy": right / confident if confident else None,
        "bins": [
            {"answers": int(count), "score": score / count, "accuracy": right / count}
            for count, score, right in bins[answers > 0].tolist()
        ],
    }


def bootstrap_interval(hits: np.ndarray, phrases: np.ndarray) -> list[float]:
    """For each photo's numbers of hits and phrases."""
    low, high = interval(resampled_shares(hits, phrases, np.arange(len(hits))[:, None]))
    if len(hits) < FEW_PHOTOS or low == high:  # resampling them shows too little spread
        return wilson_interval(hits.sum() / phrases.sum(), len(hits))
    return [low, high]
