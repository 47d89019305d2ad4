"""The reader with one part changed at a time, on a mixture, as a Markdown table.

    python benchmarks/ablation.py OUT OVERRIDE...

The overrides name the mixture. Runs that OUT already holds are not repeated, and several copies of
this script share the work.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from statistics import mean, stdev

from filelock import FileLock, Timeout

import cite

# The label, its overrides, and how many seeds it gets.
ROWS = [
    ("The default (K=4)", [], 3),
    ("K=1", ["model.K=1"], 3),
    ("No generated expressions", ["model.expressions=0"], 1),
    ("No mirror", ["model.mirror=false"], 1),
    ("No attention", ["model.layers=0"], 1),
    ("No unions", ["model.unions=0"], 1),
    ("No box regression", ["model.regression=false"], 1),
]


def figures(metrics):
    row = {"Val": metrics["val_accuracy"]}
    for name, part in metrics["by_dataset"].items():
        row |= {name: part["accuracy"]} | ({f"{name} AP": part["ap"]} if "ap" in part else {})
    return row


def cell(values):
    spread = f" ± {100 * stdev(values):.1f}" if len(values) > 1 else ""
    return f"{100 * mean(values):.1f}{spread}"


def main(out, *overrides):
    table = {}
    for number, (label, changes, seeds) in enumerate(ROWS):
        for seed in range(seeds):
            folder = Path(out, f"row{number}-seed{seed}")
            with suppress(Timeout), FileLock(folder.with_suffix(".lock"), timeout=0):
                if not (folder / "metrics.json").exists():
                    cite.train(None, *overrides, *changes, seed=seed, run_dir=folder)
            table.setdefault(label, []).append(folder / "metrics.json")
    for number, (label, paths) in enumerate(table.items()):
        if runs := [figures(json.loads(path.read_bytes())) for path in paths if path.exists()]:
            if not number:
                print(f"| | Seeds | {' | '.join(runs[0])} |\n{'| --- ' * (len(runs[0]) + 2)}|")
            cells = [cell([run[key] for run in runs]) for key in runs[0]]
            print(f"| {label} | {len(runs)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
