"""Does training on sampled rows, grouped by photo, cost accuracy against the dense baseline?

    python benchmarks/sampled_rows.py FLICKR30K_ROOT [sampled] [dense]

Each is tested at its best epoch on val.
"""

import copy
import io
import sys

import torch
from common import experiment, report, train_as_usual
from dense import dense_step, shuffled_batches

from cite.grounding.scoring import score_split
from cite.training.preparation import prepare

SETTINGS = [
    "model.M=64",
    "model.dropout=0",
    "optim.average=0",
    "optim.lr=1e-3",
    "optim.batch_size=100",
]
SETTINGS += [
    "dataset.train_photos=200",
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


# How to train, for how many epochs, and with how many seeds. A dense epoch takes 40 times as long.
METHODS = {"sampled": (train_as_usual, 14, 3), "dense": (train_densely, 6, 1)}


def main(root, *methods):
    for name in methods or METHODS:
        train, epochs, seeds = METHODS[name]
        for seed in range(seeds):
            run = experiment(root, *SETTINGS, f"trainer.max_epochs={epochs}", f"seed={seed}")
            model, splits, _ = prepare(run)
            train(run, model, splits)
            for split in ("val", "test"):
                report(f"{name}, seed {seed}, {split}", 100 * accuracy(model, splits[split]), "%")


if __name__ == "__main__":
    main(*sys.argv[1:])
