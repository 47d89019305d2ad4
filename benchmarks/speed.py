"""Training and scoring beside the dense baseline, at the paper's sizes, on the CPU.

    python benchmarks/speed.py FLICKR30K_ROOT

Annotations, Edge Boxes and VGG16 features are real. Phrase vectors are random, since only a
large data set supports the paper's 6,000 values.
"""

import io
import sys
import tempfile
import time
import zlib
from itertools import islice
from pathlib import Path

import torch
from common import experiment, finish, print_hardware, report
from dense import dense_logits, dense_step, shuffled_batches
from lightning import Callback

from cite.features import TEXT_ENCODERS, TextEncoder
from cite.features.hglmm import Hglmm
from cite.grounding.evaluation import score_split
from cite.runtime import has_bfloat16
from cite.training.fit import build_trainer, fit
from cite.training.run import prepare

SETTINGS = ["~text", "+text.name=random", "dataset.train_photos=280", "trainer.accelerator=cpu"]
TARGETS = {"32-true": (15, 2.5), "bf16-mixed": (60, 10)}
DENSE_BATCHES = 2


@TEXT_ENCODERS.register("random")
class RandomText(TextEncoder):
    def canonical(self, phrase):
        return Hglmm().canonical(phrase)

    def encode_phrases(self, phrases):
        seeded = (torch.Generator().manual_seed(zlib.crc32(text.encode())) for text in phrases)
        return torch.stack([torch.randn(6000, generator=chance) / 77 for chance in seeded])


class EpochTimer(Callback):
    def on_train_epoch_start(self, trainer, module):
        self.start = time.perf_counter()

    def on_train_epoch_end(self, trainer, module):
        self.seconds = time.perf_counter() - self.start


def dense_rates(run):
    """Phrases a second, with the batches already in memory."""
    model, splits = prepare(run)
    network, chance = model.network.train(), torch.Generator().manual_seed(0)
    optimiser = torch.optim.Adam(network.parameter_groups(), run.optimisation.lr, fused=True)
    dense_step(
        network, optimiser, next(shuffled_batches(splits["train"], 8, chance)), run.sampling, chance
    )
    batches = list(islice(shuffled_batches(splits["train"], 200, chance), DENSE_BATCHES))
    start = time.perf_counter()
    for queries in batches:
        dense_step(network, optimiser, queries, run.sampling, chance)
    training = 200 * DENSE_BATCHES / (time.perf_counter() - start)
    network.eval()
    start = time.perf_counter()
    with torch.inference_mode():
        for queries in batches:
            dense_logits(network, queries)
    return training, 200 * DENSE_BATCHES / (time.perf_counter() - start)


def our_rates(run):
    """Phrases a second in the second whole epoch, and in evaluate.py's loop over the test split."""
    model, splits = prepare(run)
    timer = EpochTimer()
    with tempfile.TemporaryDirectory() as folder:
        trainer, schedule = build_trainer(run, Path(folder))
        trainer.callbacks.append(timer)
        fit(trainer, schedule, run, model.network, splits["train"], splits["val"])
    start = time.perf_counter()
    score_split(model, splits["test"], None, io.StringIO())
    scoring = splits["test"].phrase_count / (time.perf_counter() - start)
    return splits["train"].phrase_count / timer.seconds, scoring


def main(root):
    print_hardware()
    dense = dense_rates(experiment(root, *SETTINGS))
    for task, rate in zip(("training", "scoring"), dense, strict=True):
        report(f"Dense float32 {task}", rate, "phrases/s")
    for precision, targets in TARGETS.items():
        if precision == "bf16-mixed" and not has_bfloat16(torch.device("cpu")):
            print("This CPU has no bfloat16, so that path is not timed.")
            continue
        loop = [
            f"trainer.precision={precision}",
            "trainer.max_epochs=2",
            "trainer.limit_val_batches=0",
        ]
        rates = our_rates(experiment(root, *SETTINGS, *loop))
        for task, rate, base, target in zip(
            ("training", "scoring"), rates, dense, targets, strict=True
        ):
            report(f"CITE {precision} {task}", rate, "phrases/s")
            report("  against dense", rate / base, "x", at_least=target)
    finish()


if __name__ == "__main__":
    main(sys.argv[1])
