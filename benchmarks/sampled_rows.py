"""Does training on sampled rows, grouped by photo, cost accuracy against the dense baseline?

    python benchmarks/sampled_rows.py FLICKR30K_ROOT [OVERRIDE...]

Both start from the same weights and train for the same epochs. Each is tested at its best on val.
"""

import copy
import io
import sys
import tempfile
from pathlib import Path

import torch
from common import experiment, report
from dense import dense_step, shuffled_batches

from cite.grounding.evaluation import score_split
from cite.training.fit import build_trainer, fit
from cite.training.run import prepare

SETTINGS = [
    "model.M=64",
    "model.dropout=0",
    "optim.average=0",
    "optim.lr=1e-3",
    "optim.batch_size=100",
]
SETTINGS += [
    "dataset.train_photos=200",
    "trainer.max_epochs=6",
    "trainer.precision=32-true",
    "trainer.accelerator=cpu",
]


def accuracy(model, split):
    model.network.eval()
    return score_split(model, split, None, io.StringIO()).tally.share("accuracy")


def train_densely(run, model, splits):
    network, chance = model.network, torch.Generator().manual_seed(run.seed)
    optimiser = torch.optim.Adam(network.parameter_groups(), run.optimisation.lr, fused=True)
    epochs = []
    for _ in range(run.trainer["max_epochs"]):
        network.train()
        for queries in shuffled_batches(splits["train"], run.optimisation.batch_size, chance):
            dense_step(network, optimiser, queries, run.sampling, chance)
        epochs.append((accuracy(model, splits["val"]), copy.deepcopy(network.state_dict())))
    network.load_state_dict(max(epochs, key=lambda epoch: epoch[0])[1])


def train_as_usual(run, model, splits):
    with tempfile.TemporaryDirectory() as folder:
        fit(*build_trainer(run, Path(folder)), run, model.network, splits["train"], splits["val"])


def main(root, *overrides):
    run = experiment(root, *SETTINGS, *overrides)
    for name, train in {"Sampled rows": train_as_usual, "Dense": train_densely}.items():
        model, splits = prepare(run)
        train(run, model, splits)
        for split in ("val", "test"):
            report(f"{name}, {split}", 100 * accuracy(model, splits[split]), "%")


if __name__ == "__main__":
    main(*sys.argv[1:])
