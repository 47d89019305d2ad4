"""How a model scores phrases that are not in a photo, which are taken from other photos."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from cite import ranks
from cite.datasets import Phrase, Sample
from cite.grounding.calibration import fit_calibration, labelled
from cite.grounding.saved import Model
from cite.model import Calibration
from cite.pipeline.batches import MAX_PHOTOS as BATCH_PHOTOS
from cite.pipeline.batches import FeatureSplit, build_queries
from cite.words import foreign_phrases

FOREIGN_PHRASES = 6  # for each photo
MAX_PHOTOS = 1000  # of each data set

type Own = Sequence[tuple[float, bool]]  # each phrase's presence logit, and whether it is present


class PresenceLogits(NamedTuple):
    present: np.ndarray
    absent: np.ndarray


def donors(split: FeatureSplit) -> dict[int, int]:
    """The photos that are judged, each with a distant one from the same data set."""
    return {
        place: donor
        for places in split.photos.samples.places_by_origin().values()
        for place, donor in zip(
            places[:MAX_PHOTOS].tolist(),
            np.roll(places, -(len(places) // 2)).tolist(),
            strict=False,
        )
    }


def presence_logits(model: Model, split: FeatureSplit, own: Own | None = None) -> PresenceLogits:
    """Of the photos' own phrases, unless those are given, and of foreign ones."""
    donor_of = donors(split)

    def questioned(place: int) -> Sample:
        sample, donor = split.samples([place, donor_of[place]])
        foreign = foreign_phrases(
            (phrase.text for phrase in donor.phrases if phrase.boxes),
            (f"{phrase.text} {phrase.caption}" for phrase in sample.phrases),
        )
        kept = [phrase._replace(caption="") for phrase in sample.phrases] if own is None else []
        return sample._replace(phrases=kept + [Phrase(t, []) for t in foreign[:FOREIGN_PHRASES]])

    def score(places: list[int]) -> Own:
        asked = {place: sample for place in places if (sample := questioned(place)).phrases}
        if not asked:
            return []
        queries = build_queries(list(map(split.regions, asked)), [*asked.values()], split.phrases)
        present = [bool(phrase.boxes) for sample in asked.values() for phrase in sample.phrases]
        return list(zip(model.outputs(queries).presence.tolist(), present, strict=True))

    judged = list(donor_of)
    batches = [judged[at : at + BATCH_PHOTOS] for at in range(0, len(judged), BATCH_PHOTOS)]
    rows = list(chain(own or (), *ranks.map_shared(score, batches)))
    values = np.array([logit for logit, _ in rows], np.float32)
    mask = np.array([present for _, present in rows])
    return PresenceLogits(values[mask], values[~mask])


def calibrate(model: Model, val: FeatureSplit) -> Calibration:
    return fit_calibration(*presence_logits(model, val))


def measure_absence(model: Model, split: FeatureSplit, own: Own) -> dict[str, float] | None:
    from sklearn.metrics import roc_auc_score

    calibration = model.config.calibration
    present, absent = (
        calibration.probabilities(torch.from_numpy(part)).numpy()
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
