"""The reader on a mixture, with one part changed at a time, as a Markdown table.

    python benchmarks/ablation.py ROOT OUT [OVERRIDE...]

ROOT holds flickr30k-small, refcoco and coco-large. The runs are kept in OUT, and the same command
continues them. Several copies of it share the work; repeat it once they have ended.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from statistics import mean, stdev

from filelock import FileLock, Timeout

import cite

PARTS = {
    "refcoco": {"root": "refcoco", "weight": 2},
    "coco": "coco-large",
    "flickr30k": "flickr30k-small",
}
# The label, its overrides, and how many seeds it gets.
ROWS = [
    ("The default (K=4)", [], 3),
    ("K=1", ["model.K=1"], 3),
    ("No generated expressions", ["model.expressions=0"], 1),
    ("No mirroring", ["model.mirror=false"], 1),
    ("No attention", ["model.layers=0"], 1),
    ("No unions", ["model.unions=0"], 1),
    ("No box regression", ["model.regression=false"], 1),
]


def metrics_of(root, folder, overrides):
    """None while another copy is at work on that run."""
    path = folder / "metrics.json"
    with suppress(Timeout), FileLock(f"{folder}.lock", timeout=0):
        if not path.exists():
            mixture = {"root": root, "parts": PARTS}
            cite.train(mixture, "trainer.max_epochs=3", *overrides, run_dir=folder)
    return json.loads(path.read_text("utf-8")) if path.exists() else None


def figures(metrics):
    parts = metrics["by_dataset"]
    return [metrics["val_accuracy"], *(parts[p]["accuracy"] for p in PARTS), parts["coco"]["ap"]]


def cell(values):
    spread = f" ± {100 * stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * mean(values):.1f}{spread}"


def main(root, out, *overrides):
    print("| | Seeds | Val | RefCOCO | COCO names | Flickr30K | COCO AP |\n" + "| --- " * 7 + "|")
    for label, changes, seeds in ROWS:
        runs = [
            metrics_of(root, Path(out, ",".join(own)), [*own, *overrides])
            for own in ([*changes, f"seed={seed}"] for seed in range(seeds))
        ]
        finished = [figures(metrics) for metrics in runs if metrics]
        cells = map(cell, zip(*finished, strict=True))
        print(f"| {label} | {len(finished)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
