"""From a labelled folder to a detector: its AP and time, what it forgets, and `detect`'s speed.

    python benchmarks/instances.py OUT COCO_ROOT FOLDER...

Each folder is trained on with the default settings, by the shell command and from an empty cache,
and again with ten of its photos. Runs that OUT already holds are not repeated.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random
from statistics import fmean, median

import numpy as np
from common import finish, print_hardware, report, seconds

import cite
from cite.boxes import area
from cite.datasets import DATASETS, Phrase, recognise
from cite.grounding.average_precision import InstanceTally, judge_instances
from cite.grounding.metrics import top_hits
from cite.grounding.routing import Grounded, detect_queries
from cite.layouts import placed
from cite.pipeline.batches import build_queries
from cite.pipeline.cache import Cache
from cite.pipeline.classes import asking_classes, class_names
from cite.pipeline.index import open_index
from cite.pipeline.splits import join_features, open_photos
from cite.training.expressions import generate

OWL = "google/owlvit-base-patch32"
EXPRESSIONS = 6  # a photo, at most


def singular(name):
    return name.replace("-", " ").removesuffix("s")


WORDINGS = {
    "an article": lambda name: f"a {singular(name)}",
    "the plural": lambda name: singular(name) + ("es" if name.endswith("sh") else "s"),
}


def train(folder, root, cache, *overrides):
    command = [sys.executable, Path(__file__).parent.parent / "train.py", f"dataset.root={root}"]
    if not folder.exists():
        time = seconds(
            lambda: subprocess.run(
                [*command, f"run_dir={folder}", *overrides],
                env=os.environ | {"CITE_CACHE": str(cache)},
                stdout=subprocess.DEVNULL,
                check=True,
            )
        )
        report(f"{folder.name}: the whole command", time, "s", at_most=300)
    metrics = json.loads((folder / "metrics.json").read_bytes())
    untrained = metrics["detection"]["untrained"]
    for name in ("ap", "ap50"):
        label = f"{folder.name}: {name}, beside {untrained[name]:.1%} untrained"
        report(label, 100 * metrics[name], "%", at_least=round(100 * untrained[name], 1))
    return metrics


def open_test(root, model, cache):
    dataset = DATASETS.build({"name": recognise(root), "root": root})
    index = open_index(dataset, cache)
    opened = open_photos(dataset, index, ["test"], backgrounds=True)
    whole = join_features(
        dataset, opened, model.source, "", cache, "float16", detail=model.whole_detail
    )
    return asking_classes(whole["test"], class_names(dataset, index.splits["train"]))


def ap_as_worded(grounder, split, reword):
    tally = InstanceTally()
    for places in split.scoring_batches(4):
        queries = split.queries(places)
        samples = [
            sample._replace(phrases=[p._replace(text=reword(p.text)) for p in sample.phrases])
            for sample in split.samples(places)
        ]
        asked = build_queries(queries.photos, samples, grounder.prompter.phrases)
        tally.photos += judge_instances(queries, detect_queries(grounder.model, asked, 0.001))
    return 100 * tally.average_precision()["ap"]


def on_expressions(grounder, split):
    """Accuracy on positions, sizes and relations that are generated from the test labels."""
    hits = []
    for place, sample in enumerate(split.photos.samples):
        photo = split.regions(place)
        objects = {phrase.text: placed(phrase.boxes, photo.size) for phrase in sample.phrases}
        phrases = [
            Phrase(text, [tuple(np.multiply(boxes[0], photo.size * 2))])
            for text, boxes in generate(objects, EXPRESSIONS, Random(sample.id))
            if not boxes[1:]
        ]
        if phrases:
            asked = [sample._replace(phrases=phrases)]
            queries = build_queries([photo], asked, grounder.prompter.phrases)
            hits += top_hits(
                Grounded.of(grounder.model, queries).answers(), queries.targets
            ).tolist()
    return 100 * fmean(hits), len(hits)


def on_coco_names(model, split):
    """Accuracy on the classes that a photo has, and the share of the others called present."""
    hits, accepted = [], []
    for places in split.scoring_batches():
        queries = split.queries(places)
        answers, is_there = Grounded.of(model, queries).answers(), area(queries.parts).amax(1) > 0
        hits += top_hits(answers, queries.parts)[is_there].tolist()
        accepted += answers.present[~is_there].tolist()
    return 100 * fmean(hits), 100 * fmean(accepted)


def phrases_cost(grounder, photos, names, label):
    """The classes come first. Both questions take turns on each photo."""
    questions = [[*grounder.classes, *names][:count] for count in (1, 80)]
    times = [[seconds(grounder.detect, photo, asked) for asked in questions] for photo in photos]
    one, many = map(median, zip(*times[1:], strict=True))
    report(f"{label}: detect, one phrase", one, "s")
    report("  80 phrases against one", many / one, "x", at_most=1.3)


def main(out, coco, *roots):
    print_hardware()
    out, bare, figures = Path(out), cite.load(OWL), {"all": [], "ten": []}
    on_coco = open_test(Path(coco), bare.model, Cache())
    before = on_coco_names(bare.model, on_coco)
    report("COCO names, untrained: accuracy", before[0], "%")
    report("  absent names called present", before[1], "%")
    names = [phrase.text for phrase in on_coco.photos.samples[0].phrases]
    for root in map(Path, roots):
        with tempfile.TemporaryDirectory() as cache:
            figures["all"].append(train(out / root.name, root, cache))
            figures["ten"].append(
                train(out / f"{root.name}-10", root, cache, "dataset.train_photos=10")
            )
            grounder = cite.load(out / root.name)
            split = open_test(root, grounder.model, Cache(Path(cache)))
            with grounder.model.network.remembering():
                for label, reword in WORDINGS.items():
                    lost = 100 * figures["all"][-1]["ap"] - ap_as_worded(grounder, split, reword)
                    report(f"  AP lost with {label}", lost, "points", at_most=3)
                for label, own in {
                    "trained": grounder,
                    "bundled": cite.load(),
                    "bare": bare,
                }.items():
                    accuracy, count = on_expressions(own, split)
                    report(f"  {count} generated expressions, {label}", accuracy, "%")
        after = on_coco_names(grounder.model, on_coco)
        report("  COCO names: accuracy moved by", abs(after[0] - before[0]), "points", at_most=1)
        report(
            "  absent names called present moved by", abs(after[1] - before[1]), "points", at_most=2
        )
        phrases_cost(grounder, sorted(root.rglob("*.jpg"))[:8], names, root.name)
    phrases_cost(cite.load(), sorted(Path(coco).rglob("*.jpg"))[:12], names, "Bundled")
    for size, name, least in (("all", "ap", 55), ("all", "ap50", 82), ("ten", "ap", 33)):
        mean = 100 * fmean(metrics[name] for metrics in figures[size])
        report(f"Mean {name}, {size} photos", mean, "%", at_least=least)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
