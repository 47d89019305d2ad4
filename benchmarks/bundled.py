"""The bundled model beside its untrained detector, and the plot of its scores' reliability.

    python benchmarks/bundled.py ROOT [MODEL] [SPLIT]

ROOT holds flickr30k, refcoco, coco-large, and in domains some folders that no part has photos of.
"""

import csv
import json
import random
import re
import string
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from common import finish, print_hardware, report, seconds
from matplotlib.figure import Figure

import cite
from cite.datasets import DATASETS
from cite.grounding.detectors import ModelFinder
from cite.pipeline.cache import Cache
from cite.pipeline.lazy_photo import LazyPhoto

OWL = "google/owlvit-base-patch32"
PLOT = Path(__file__).parent.parent / "docs/reliability.png"
PARTS = {"refcoco": "RefCOCO expressions", "coco-large": "COCO names", "flickr30k": "Flickr30K"}


def evaluate(model, root, split):
    """The metrics, and the predictions."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = cite.evaluate(model, root, split=split, run_dir=folder)
        lines = Path(folder, "predictions.jsonl").read_text("utf-8").splitlines()
    return metrics, list(map(json.loads, lines))


def beside(label, own, untrained, at_least=0, gain=0):
    least = max(at_least, 100 * untrained + gain)
    report(f"{label}, beside {untrained:.1%} untrained", 100 * own, "%", at_least=least)


def report_part(name, metrics, at_least=0, gain=0, ap_gain=0):
    label = f"{name}: {metrics['phrases']} phrases"
    beside(label, metrics["accuracy"], metrics["baselines"]["detector"], at_least, gain)
    print("  95% interval {:.1%} to {:.1%}".format(*metrics["accuracy_ci95"]))
    if "ap" in metrics:
        beside("  AP", metrics["ap"], metrics["detection"]["untrained"]["ap"], gain=ap_gain)


def report_scores(metrics):
    scores = metrics["calibration"]
    report("  calibration error", 100 * scores["error"], "points", at_most=5)
    report("  right, of those scored 0.8", 100 * scores["confident_accuracy"], "%", at_least=80)
    print(" ", metrics["absence"], metrics.get("accuracy_with_caption"))
    print(" ", {kind: round(row["accuracy"], 3) for kind, row in metrics["by_category"].items()})


def on_sides(predictions):
    return fmean(
        row["correct"] for row in predictions if re.search(r"\b(left|right)\b", row["phrase"])
    )


def report_presence(grounder, root, split):
    dataset, chance = DATASETS.build({"name": "coco", "root": root}), random.Random(split)
    finder, people, nonsense = ModelFinder(grounder, Cache()), {True: [], False: []}, []
    for sample in (sample for name, sample in dataset.read() if name == split):
        words = ("".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(2))
        photo = LazyPhoto(dataset.photo_path(sample))
        ((person, gibberish),) = finder.find(photo, [["a person", " ".join(words)]])
        people[any(phrase.text == "person" for phrase in sample.phrases)].append(person.present)
        nonsense.append(gibberish.present)
    for has, verdicts in people.items():
        label = f'"a person": right in {len(verdicts)} photos with{"" if has else "out"} people'
        report(label, 100 * fmean(verdict == has for verdict in verdicts), "%", at_least=90)
    report("Random letters: absent", 100 - 100 * fmean(nonsense), "%", at_least=95)


def report_further_phrase(grounder, root):
    with next(root.glob("*.csv")).open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "val"][::30]
    photo = grounder.encode(root / "images" / rows[0]["image"])
    times = [seconds(grounder.ground, photo, row["phrase"]) for row in rows]
    report("A further expression on an encoded photo", 1000 * median(times), "ms", at_most=30)


def plot(figures):
    figure = Figure((4.6, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    for name, metrics in figures.items():
        bins = metrics["calibration"]["bins"]
        points = [[row[key] for row in bins] for key in ("score", "accuracy")]
        axes.plot(*points, label=PARTS[name], linewidth=1)
        axes.scatter(*points, s=[400 * row["answers"] / metrics["phrases"] for row in bins])
    axes.set(xlabel="score", ylabel="Share of right boxes", xlim=(0, 1), ylim=(0, 1))
    axes.legend()
    figure.savefig(PLOT, dpi=100)


def main(root, model="bundled", split="test"):
    print_hardware()
    root, figures = Path(root), {}
    targets = {"at_least": 65}, {"gain": 3, "ap_gain": 4}, {"at_least": 84}
    for name, target in zip(PARTS, targets, strict=True):
        figures[name], predictions = evaluate(model, root / name, split)
        report_part(name, figures[name], **target)
        report_scores(figures[name])
        if name == "refcoco":
            untrained = on_sides(evaluate(OWL, root / name, split)[1])
            beside('  with "left" or "right"', on_sides(predictions), untrained, at_least=80)
    for folder in sorted((root / "domains").iterdir()):
        report_part(folder.name, evaluate(model, folder, split)[0])
    report_presence(cite.load(model), root / "coco-large", split)
    report_further_phrase(cite.load(model), root / "refcoco")
    if (model, split) == ("bundled", "test"):
        plot(figures)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
