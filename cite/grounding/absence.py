"""How a model scores phrases that are not in a photo, which are taken from other photos."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from cite import ranks
from cite.datasets import Phrase, Sample
from cite.grounding.calibration import Calibration, fit_calibration, labelled
from cite.grounding.saved import Model
from cite.pipeline.batches import FeatureSplit, build_queries
from cite.words import foreign_to

FOREIGN_PHRASES = 6  # a photo
MAX_PHOTOS = 1000


class PresenceLogits(NamedTuple):
    present: np.ndarray
    absent: np.ndarray


def foreign_phrases(sample: Sample, donor: Sample) -> list[Phrase]:
    """Some of the donor's phrases whose last word the sample's own text never uses.

    Annotators name only part of a photo, so a few of these are in it after all.
    """
    is_foreign = foreign_to(f"{phrase.text} {phrase.caption}" for phrase in sample.phrases)
    texts = [phrase.text for phrase in donor.phrases if phrase.boxes and is_foreign(phrase.text)]
    return [Phrase(text, []) for text in texts[:FOREIGN_PHRASES]]


def presence_logits(
    model: Model, split: FeatureSplit, own: Sequence[tuple[float, bool]] | None = None
) -> PresenceLogits:
    """The best logit of the photos' own phrases, and of foreign and annotated absent ones.

    `own` holds each own phrase's logit and whether it is present, if they are already known.
    """

    def score(places: list[int]) -> list[tuple[float, bool]]:
        donors = split.samples([(place + len(split) // 2) % len(split) for place in places])
        asked = {
            place: phrases
            for place, sample, donor in zip(places, split.samples(places), donors, strict=True)
            if (
                phrases := [
                    *(sample.phrases if own is None else ()),
                    *foreign_phrases(sample, donor),
                ]
            )
        }
        if not asked:
            return []
        photos = [split.regions(place) for place in asked]
        logits = model.answer(build_queries(photos, list(asked.values()), split.phrases)).logits
        present = [bool(phrase.boxes) for phrases in asked.values() for phrase in phrases]
        return list(zip(logits.amax(1).tolist(), present, strict=True))

    batches = [places for places in split.scoring_batches() if places[0] < MAX_PHOTOS]
    rows = list(chain(own or (), *ranks.map_shared(score, batches)))
    values, mask = (
        np.array([row[0] for row in rows], np.float32),
        np.array([row[1] for row in rows]),
    )
    return PresenceLogits(values[mask], values[~mask])


def calibrate(model: Model, val: FeatureSplit) -> Calibration:
    return fit_calibration(*presence_logits(model, val))


def measure_absence(
    model: Model, split: FeatureSplit, own: Sequence[tuple[float, bool]]
) -> dict[str, float] | None:
    from sklearn.metrics import roc_auc_score

    calibration = model.config.calibration
    present, absent = (
        calibration.scores(torch.from_numpy(part)).numpy()
        for part in presence_logits(model, split, own)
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
