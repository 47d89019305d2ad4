"""How a model scores phrases that are not in a photo, which are taken from other photos."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from cite.datasets import Phrase, Sample
from cite.grounding.calibration import Calibration, fit_calibration, labelled
from cite.grounding.saved import Model
from cite.pipeline.batches import FeatureSplit, build_queries
from cite.words import stems

FOREIGN_PHRASES = 6  # a photo
MAX_PHOTOS = 1000


class PresenceLogits(NamedTuple):
    present: np.ndarray
    absent: np.ndarray


def foreign_phrases(sample: Sample, donor: Sample) -> list[Phrase]:
    """Some of the donor's phrases whose last word the sample's own text never uses.

    Annotators name only part of a photo, so a few of these are in it after all.
    """
    own = {stem for phrase in sample.phrases for stem in stems(f"{phrase.text} {phrase.caption}")}
    texts = [p.text for p in donor.phrases if p.boxes and own.isdisjoint(stems(p.text)[-1:])]
    return [Phrase(text, []) for text in texts[:FOREIGN_PHRASES]]


def presence_logits(model: Model, split: FeatureSplit) -> PresenceLogits:
    """The best logit of the photos' own phrases, and of foreign and annotated absent ones."""
    logits, present = [], []
    for places in _first_batches(split):
        donors = split.samples([(place + len(split) // 2) % len(split) for place in places])
        asked = [
            [*sample.phrases, *foreign_phrases(sample, donor)]
            for sample, donor in zip(split.samples(places), donors, strict=True)
        ]
        queries = build_queries([split.regions(place) for place in places], asked, split.phrases)
        logits += model.answer(queries).logits.amax(1).tolist()
        present += [bool(phrase.boxes) for phrases in asked for phrase in phrases]
    values, mask = np.array(logits, np.float32), np.array(present)
    return PresenceLogits(values[mask], values[~mask])


def _first_batches(split: FeatureSplit) -> Iterator[list[int]]:
    return (places for places in split.scoring_batches() if places[0] < MAX_PHOTOS)


def calibrate(model: Model, val: FeatureSplit) -> Calibration:
    return fit_calibration(*presence_logits(model, val))


def measure_absence(model: Model, split: FeatureSplit) -> dict[str, float] | None:
    from sklearn.metrics import roc_auc_score

    calibration = model.config.calibration
    present, absent = (
        calibration.scores(torch.from_numpy(part)).numpy() for part in presence_logits(model, split)
    )
    if not len(present) or not len(absent):
        return None
    scores, labels = labelled(present, absent)
    return {
        "threshold": calibration.threshold,
        "absent_phrases": len(absent),
        "present_accepted": float((present >= calibration.threshold).mean()),
        "absent_rejected": float((absent < calibration.threshold).mean()),
        "auc": float(roc_auc_score(labels, scores)),
    }
