"""Fit the bare detector's scores on val, for phrases and for examples.

    python benchmarks/zero_shot.py COCO_ROOT

Each photo is asked for its own classes and as many absent ones, as a user asks for what may be
there. The constants in cite/grounding/saved.py come from here.
"""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
from common import print_hardware, report
from sklearn.linear_model import LogisticRegression

import cite
from cite.boxes import area
from cite.datasets import DATASETS
from cite.grounding.average_precision import HIT, InstanceTally
from cite.grounding.calibration import fit_calibration, fit_detection
from cite.grounding.detection import judge_split
from cite.grounding.examples import encode_example
from cite.grounding.metrics import top_hits
from cite.images import read_photo
from cite.model import BoxCalibration
from cite.phrases import Phrases
from cite.pipeline.cache import Cache
from cite.pipeline.classes import asking_classes, at_even_odds, class_names
from cite.pipeline.index import open_index
from cite.pipeline.phrase_store import PhraseStore
from cite.pipeline.splits import join_features, open_photos

EXAMPLE_CLASSES, SMALLEST_EXAMPLE = 24, 50
LEAST_LOGIT = -3.9


def judged(model, split, label):
    """Reports on the model's own scores, and gives the boxes by their raw logits."""
    tally = InstanceTally(judge_split(model, split))
    for name, value in (tally.average_precision() | tally.at_threshold()).items():
        if name in ("ap50", "precision", "recall"):
            report(f"{label}: {name}", 100 * value, "%")
    raw = replace(model, config=model.config.model_copy(update={"detection": BoxCalibration()}))
    return InstanceTally(judge_split(raw, split))


def fit_with_gaps(tally):
    rows = [
        (logit, logit - own.logits[0], outcome == HIT)
        for own in tally.answers
        for logit, outcome in zip(own.logits, own.outcomes, strict=True)
        if logit > LEAST_LOGIT
    ]
    inputs, hits = np.array(rows)[:, :2], np.array(rows)[:, 2] > 0
    fitted = LogisticRegression().fit(inputs, hits)
    scores = fitted.predict_proba(inputs)[:, 1]
    order = np.argsort(-scores)
    best = (hits[order].cumsum() / (np.arange(1, len(hits) + 1) + tally.objects)).argmax()
    (slope, gap), intercept = fitted.coef_[0], fitted.intercept_[0]
    print(
        f"slope={slope:.2f} {intercept=:.2f} gap={gap / slope:.2f} first={scores[order[best]]:.2f}"
    )


def fit_presence(model, split):
    """For `ground`, which reads a phrase as it is typed."""
    logits, hits, is_there = [], [], []
    for queries in map(split.queries, split.scoring_batches()):
        outputs = model.outputs(queries)
        logits += outputs.presence.tolist()
        hits += top_hits(model.decode(outputs), queries.parts).tolist()
        is_there += (area(queries.parts).amax(1) > 0).tolist()
    logits, hits, is_there = map(np.array, (logits, hits, is_there))
    fitted = fit_calibration(logits[is_there], logits[~is_there])
    print(fitted.model_copy(update={"accuracy": hits[is_there].mean()}))


def examples(dataset, train, names):
    """Each class's first object in train that is not small."""
    found = {}
    for sample in train:
        for text, boxes, *_ in sample.phrases:
            x0, y0, x1, y1 = boxes[0]
            if text in names and min(x1 - x0, y1 - y0) > SMALLEST_EXAMPLE:
                found.setdefault(text, cite.Example(dataset.photo_path(sample), boxes[0]))
    return found


def fit_examples(model, split, shown, label):
    held = PhraseStore(model.source)
    held.hold(
        shown,
        lambda texts: Phrases.concatenate([encode_example(model.source, shown[t]) for t in texts]),
    )
    tally = judged(model, replace(split, phrases=held), label)
    print(fit_detection(*tally.judged(), tally.objects))


def main(root):
    print_hardware()
    model = cite.load("google/owlvit-base-patch32").model
    dataset = DATASETS.build({"name": "coco", "root": root})
    index = open_index(dataset, Cache())
    opened = open_photos(dataset, index, ["val"])
    val = join_features(dataset, opened, model.source, "", Cache(), "float16")["val"]
    every = asking_classes(val, class_names(dataset, index.splits["train"]))
    fit_presence(model, at_even_odds(every))
    fit_with_gaps(judged(model, at_even_odds(every), "Phrases"))

    counts = Counter(phrase.text for sample in val.photos.samples for phrase in sample.phrases)
    common = [name for name, _ in counts.most_common(EXAMPLE_CLASSES)]
    shown = examples(dataset, index.splits["train"], common)
    split = at_even_odds(asking_classes(val, {"": list(shown)}))
    judged(model, split, "The commonest classes by name")
    fit_examples(model.by_example, split, shown, "The same by one example each")
    crops = {name: cite.Example(read_photo(one.photo).crop(one.box)) for name, one in shown.items()}
    fit_examples(model.by_crop, split, crops, "The same examples as crops")


if __name__ == "__main__":
    main(*sys.argv[1:])
