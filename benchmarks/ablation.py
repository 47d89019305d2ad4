"""The ranker with one part changed at a time, as a Markdown table.

python benchmarks/ablation.py FLICKR30K_ROOT [OVERRIDE...]
"""

import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev

from common import experiment

from cite.training.run import train

# The label, its overrides, and how many seeds it gets.
ROWS = [
    ("The default (K=4)", [], 3),
    ("K=1", ["model.K=1"], 3),
    ("No box regression", ["model.regression=false"], 1),
    ("No unions", ["model.unions=0"], 1),
    ("No attention", ["model.layers=0"], 1),
    ("No voting", ["model.voting=false"], 1),
    ("Distinct concepts", ["model.distinct=1"], 1),
]


def cell(values):
    spread = f" ± {100 * stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * mean(values):.1f}{spread}"


def main(root, *overrides):
    print("| | Seeds | Val | Test, phrase alone | Test, with caption |\n" + "| --- " * 5 + "|")
    for label, changes, seeds in ROWS:
        runs = []
        for seed in range(seeds):
            run = experiment(
                root, "recipe=detector", "model=ranker", f"seed={seed}", *overrides, *changes
            )
            with tempfile.TemporaryDirectory() as folder:
                runs.append(train(run, Path(folder)))
        keys = ("val_accuracy", "accuracy", "accuracy_with_caption")
        cells = [cell([metrics[key] for metrics in runs]) for key in keys]
        print(f"| {label} | {seeds} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
