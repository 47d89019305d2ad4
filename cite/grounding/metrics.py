"""Accuracy and its companions, counted a batch at a time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cite.boxes import HIT_IOU, best_iou
from cite.datasets import Sample
from cite.model import Answers, Queries

RECALL_RANKS = (1, 5, 10)
RESAMPLES = 2000


def top_hits(answers: Answers, targets: Tensor) -> Tensor:
    return best_iou(answers.best().boxes, targets)[:, 0] >= HIT_IOU


def judge(queries: Queries, answers: Answers) -> dict[str, Tensor]:
    """Each measure's value for each query: 1 for a hit."""
    ranked = answers.best(max(RECALL_RANKS))
    hits = (best_iou(ranked.boxes, queries.targets) >= HIT_IOU) & ranked.logits.isfinite()
    proposals, counts = queries.proposals()
    covering = (best_iou(proposals, queries.targets) >= HIT_IOU).sum(1)
    measures = {
        "accuracy": hits[:, 0],
        "any_box": best_iou(ranked.boxes[:, :1], queries.parts)[:, 0] >= HIT_IOU,
        **{f"recall_{rank}": hits[:, :rank].any(1) for rank in RECALL_RANKS},
        "oracle": covering > 0,
        "random_proposal": covering / counts,
    }
    if all(photo.size != (0, 0) for photo in queries.photos):
        frames = torch.tensor([[[0.0, 0.0, *photo.size]] for photo in queries.photos])
        measures["whole_photo"] = (
            best_iou(frames[queries.photo_of], queries.targets)[:, 0] >= HIT_IOU
        )
    return measures


@dataclass
class Tally:
    totals: dict[str, float] = field(default_factory=dict)
    phrases: list[int] = field(default_factory=list)  # a photo
    hits: list[int] = field(default_factory=list)  # a photo
    category_phrases: Counter[str] = field(default_factory=Counter)
    category_hits: Counter[str] = field(default_factory=Counter)

    def add(self, samples: Sequence[Sample], measures: dict[str, Tensor]) -> None:
        for name, values in measures.items():
            self.totals[name] = self.totals.get(name, 0.0) + float(values.double().sum())
        outcomes = iter(measures["accuracy"].tolist())
        for sample in samples:
            self.phrases.append(len(sample.phrases))
            self.hits.append(0)
            for phrase, hit in zip(sample.phrases, outcomes, strict=False):
                self.hits[-1] += hit
                for category in set(phrase.categories):
                    self.category_phrases[category] += 1
                    self.category_hits[category] += hit

    def add_misses(self, sample: Sample) -> None:
        self.add([sample], {"accuracy": torch.zeros(len(sample.phrases), dtype=torch.bool)})

    def share(self, measure: str) -> float:
        return self.totals[measure] / sum(self.phrases)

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
            "by_category": {
                category: {"phrases": count, "accuracy": self.category_hits[category] / count}
                for category, count in sorted(self.category_phrases.items())
            },
        }
        if "with_caption" in self.totals:
            summary["accuracy_with_caption"] = self.share("with_caption")
        return summary


def bootstrap_interval(hits: np.ndarray, phrases: np.ndarray) -> list[float]:
    """A 95% interval from resampling photos, since one photo's phrases stand or fall together."""
    chance = np.random.default_rng(0)
    draws = (chance.integers(len(hits), size=len(hits)) for _ in range(RESAMPLES))
    return np.percentile([hits[d].sum() / phrases[d].sum() for d in draws], [2.5, 97.5]).tolist()
