"""How a model scores phrases that are not in a photo, which are taken from other photos."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cite import ranks
from cite.datasets import Phrase, Sample
from cite.grounding.calibration import fit_best_boxes, fit_calibration, labelled
from cite.grounding.metrics import top_hits
from cite.grounding.routing import Grounded
from cite.grounding.saved import Model
from cite.model import Answers, Calibration, Outputs, Queries, decode
from cite.model.decoding import support_of
from cite.pipeline.batches import MAX_PHOTOS as BATCH_PHOTOS
from cite.pipeline.batches import FeatureSplit, build_queries
from cite.reading import noun_of
from cite.words import foreign_phrases

FOREIGN_PHRASES = 6  # for each photo
USUAL_ODDS = 30  # people mostly ask for what is there
UNSURE = 0.5  # so a ranking defers where its best box is likelier wrong than right
DEFERRING_COST = 0.005  # of val's accuracy, at most
MAX_PHOTOS = 1000  # of each data set

type Own = Sequence[tuple[Any, bool]]  # what a model says of each phrase, and whether it is present


class Opinions(NamedTuple):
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


def opinions(
    ask: Callable[[Queries], list], split: FeatureSplit, own: Own | None = None
) -> Opinions:
    """Of the photos' own phrases, unless those are given, and of foreign ones."""
    donor_of = donors(split)

    def questioned(place: int) -> Sample:
        sample, donor = split.samples([place, donor_of[place]])
        foreign = foreign_phrases(
            (phrase.text for phrase in donor.phrases if phrase.boxes),
            (f"{phrase.text} {phrase.caption}" for phrase in sample.phrases),
            noun_of,
        )
        kept = [phrase._replace(caption="") for phrase in sample.phrases] if own is None else []
        return sample._replace(phrases=kept + [Phrase(t, []) for t in foreign[:FOREIGN_PHRASES]])

    def score(places: list[int]) -> Own:
        asked = {place: sample for place in places if (sample := questioned(place)).phrases}
        if not asked:
            return []
        queries = build_queries(list(map(split.regions, asked)), [*asked.values()], split.phrases)
        present = [bool(phrase.boxes) for sample in asked.values() for phrase in sample.phrases]
        return list(zip(ask(queries), present, strict=True))

    judged = list(donor_of)
    batches = [judged[at : at + BATCH_PHOTOS] for at in range(0, len(judged), BATCH_PHOTOS)]
    rows = list(chain(own or (), *ranks.map_shared(score, batches)))
    values = np.array([opinion for opinion, _ in rows], np.float32)
    mask = np.array([present for _, present in rows])
    return Opinions(values[mask], values[~mask])


class BestBoxes(NamedTuple):
    """Of some phrases, each taken to be present."""

    presence: Any  # its logit
    probabilities: Any
    hits: Any
    named: Any  # this and the next are `support_of` the box
    objectness: Any


def calibrate(model: Model, val: FeatureSplit) -> Calibration | None:
    """Of the model's own network. It takes phrases that are present and some that are not."""

    def best_boxes(outputs: Outputs, targets: Tensor, unsure: float) -> Tensor:
        certain = outputs._replace(presence=torch.full_like(outputs.presence, torch.inf))
        best = decode(certain, model.network.votes(), Calibration(unsure=unsure))
        hits, support = top_hits(best, targets.to(model.device)), support_of(best.boxes, outputs)
        return torch.column_stack(BestBoxes(outputs.presence, best.scores[:, 0], hits, *support.T))

    def ask(queries: Queries) -> list:
        outputs = model.outputs(queries)
        ways = (0, UNSURE) if outputs.objects else (0,)
        return torch.stack([best_boxes(outputs, queries.targets, way) for way in ways], 1).tolist()

    present, absent = opinions(ask, val)
    if not len(present) or not len(absent):
        return None
    ranked, deferring = (BestBoxes(*present[:, way].T) for way in (0, -1))
    # It pays on photos unlike val's, so it need not gain on val.
    defers = ranked.named.any() and deferring.hits.mean() >= ranked.hits.mean() - DEFERRING_COST
    own, foreign = deferring if defers else ranked, BestBoxes(*absent[:, 0].T)
    support = np.column_stack([own.named, own.objectness])
    fitted = fit_best_boxes(own.probabilities, own.hits > 0, support)
    fitted |= {"odds": USUAL_ODDS, "unsure": UNSURE if defers else 0.0}
    return fit_calibration(own.presence, foreign.presence).model_copy(update=fitted)


def verdicts(answers: Answers) -> list[tuple[float, bool]]:
    return list(zip(answers.presence.tolist(), answers.present.tolist(), strict=True))


def measure_absence(model: Model, split: FeatureSplit, own: Own) -> dict[str, float] | None:
    """`own` holds `verdicts`."""
    from sklearn.metrics import roc_auc_score

    present, absent = opinions(lambda q: verdicts(Grounded.of(model, q).answers()), split, own)
    if not len(present) or not len(absent):
        return None
    scores, labels = labelled(present[:, 0], absent[:, 0])
    return {
        "threshold": model.config.calibration.threshold,
        "absent_phrases": len(absent),
        "present_accepted": float((present[:, 1] == 1).mean()),
        "absent_rejected": float((absent[:, 1] == 0).mean()),
        "auc": float(roc_auc_score(labels, scores)),
    }
