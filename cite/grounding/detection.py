"""Detect a split's classes in its photos, for the metrics and for a model's calibration."""

from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

import numpy as np

from cite import ranks
from cite.datasets import Sample
from cite.drawing import HIT, MISS, TARGET, Mark
from cite.features import Can
from cite.grounding.average_precision import (
    FALSE_ALARM,
    LOWEST_SCORE,
    Answered,
    InstanceTally,
    judge_instances,
)
from cite.grounding.calibration import fit_detection
from cite.grounding.routing import Reader, detect_queries
from cite.grounding.saved import Model
from cite.model import BoxCalibration
from cite.pipeline.batches import DETAILED_PHOTOS, FeatureSplit
from cite.pipeline.classes import Classes, asking_classes, at_even_odds
from cite.runtime import progress

EXAMPLES = 16
FURTHER_BOXES = 0.5  # of what a phrase's best box must score; each of a crowd scores less


def judge_split(model: Model, split: FeatureSplit) -> list[list[Answered]]:
    """For each photo of a split from `asking_classes`."""

    def judge(places: list[int]) -> list[list[Answered]]:
        queries = split.queries(places)
        return list(judge_instances(queries, detect_queries(model, queries, LOWEST_SCORE)))

    batches = list(split.scoring_batches(DETAILED_PHOTOS))
    label = f"Detecting in {split.photos.split}"
    return list(chain(*progress(ranks.map_shared(judge, batches), label, "batch", len(batches))))


def calibrate_detection(model: Model, val: FeatureSplit) -> BoxCalibration:
    """For a split from `asking_classes`."""
    # A model's own classes are all asked at once. Any other name is asked where it may be.
    tally = InstanceTally(judge_split(model, val if model.config.classes else at_even_odds(val)))
    fitted = fit_detection(*tally.judged(), tally.objects)
    if model.config.classes:
        return fitted
    cuts = {"first": fitted.threshold, "threshold": FURTHER_BOXES * fitted.threshold}
    return fitted.model_copy(update=cuts)


@dataclass
class Detections:
    """On the photos whose labels list every object."""

    samples: list[Sample] = field(default_factory=list)  # without their phrases
    found: list[list[Answered]] = field(default_factory=list)
    baseline: list[list[Answered]] | None = None  # the untrained detector's
    spelling: dict[str, str] = field(default_factory=dict)
    threshold: float = 0.0

    @classmethod
    def of(
        cls, model: Model, split: FeatureSplit, names: Classes, readers: list[Reader]
    ) -> Detections:
        """`readers` are those of the names."""
        if not names:
            return cls()
        asked = asking_classes(split, names)
        samples = [*asked.photos.samples, *asked.photos.unreadable]
        missed = list(map(_missed, asked.photos.unreadable))
        listed = [sample.exhaustive for sample in samples]

        def judged(model: Model) -> list[list[Answered]]:
            return list(compress(judge_split(model, asked) + missed, listed))

        spelling = {model.source.canonical(name): name for name in chain(*names.values())}
        detectors = [reader.model for reader in readers]
        own = next((one for one in detectors if one is model), detectors[0])
        found, baseline = judged(model), None
        if Can.SCORE_REGIONS in model.source.can:
            baseline = (
                found
                if all(one is model.zero_shot for one in detectors)
                else judged(model.zero_shot)
            )
        bare = [sample._replace(phrases=[]) for sample in compress(samples, listed)]
        return cls(bare, found, baseline, spelling, own.detection.threshold)

    def summary(self, origin: str | None = None) -> dict[str, Any]:
        chosen = [origin in (None, sample.origin) for sample in self.samples]
        if not any(chosen):
            return {}

        def figures(found: list[list[Answered]]) -> dict[str, Any]:
            tally = InstanceTally(list(compress(found, chosen)))
            counts = {"images": len(tally.photos), "objects": tally.objects}
            return (
                counts | tally.average_precision(self.spelling.__getitem__) | tally.at_threshold()
            )

        own = figures(self.found)
        details = own | {"threshold": self.threshold}
        if self.baseline is not None:
            details["untrained"] = own if self.baseline is self.found else figures(self.baseline)
        return {"ap": own["ap"], "ap50": own["ap50"], "detection": details}

    def examples(self) -> list[tuple[Sample, list[Mark]]]:
        """Hits in green, false alarms in red with their class, and the objects in white."""
        shown = []
        for sample, answers in zip(self.samples, self.found, strict=True):
            marks = [Mark(box, "", TARGET) for own in answers for box in own.targets.tolist()]
            marks += [
                Mark(box, self.spelling[own.name], MISS)
                if outcome == FALSE_ALARM
                else Mark(box, "", HIT)
                for own in answers
                for box, outcome in compress(
                    zip(own.boxes.tolist(), own.outcomes, strict=True), own.confident
                )
            ]
            if any(len(own.boxes) for own in answers):  # which an unreadable photo has not
                shown.append((sample, marks))
            if len(shown) == EXAMPLES:
                break
        return shown


def _missed(sample: Sample) -> list[Answered]:
    no_boxes, nothing = np.empty((0, 4)), np.empty(0)
    return [
        Answered(phrase.text, np.array(phrase.boxes), no_boxes, no_boxes, *[nothing] * 4)
        for phrase in sample.phrases
        if phrase.boxes
    ]
