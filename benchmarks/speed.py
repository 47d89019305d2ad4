"""Training and scoring beside the dense baseline, at the paper's sizes, on a GPU if there is one.

    python benchmarks/speed.py FLICKR30K_ROOT [OVERRIDE...]

Annotations, Edge Boxes and VGG16 features are real. Phrase vectors are random, since only a
large data set supports the paper's 6,000 values.
"""

import io
import sys
import time
import zlib
from copy import deepcopy
from itertools import islice

import torch
from common import criterion, experiment, finish, print_hardware, report, seconds, train_as_usual
from dense import dense_logits, dense_step, shuffled_batches
from lightning import Callback
from torch.utils.flop_counter import FlopCounterMode

from cite.features import TEXT_ENCODERS, TextEncoder
from cite.features.hglmm import Hglmm
from cite.grounding.scoring import score_split
from cite.runtime import has_bfloat16
from cite.training.data import GroundingData
from cite.training.preparation import prepare

SETTINGS = ["text=random", "dataset.train_photos=280"]
TASKS = {"training": (100, 50_000), "scoring": (20, 50_000)}  # x dense; phrases/s on an H100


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
        if module.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.start


def dense_rates(run, steps=2):
    """Phrases a second, with the batches already in memory."""
    model, splits, _ = prepare(run)
    network, chance = model.network.train(), torch.Generator().manual_seed(0)
    optimiser = torch.optim.Adam(network.parameter_groups(), run.optimisation.lr, fused=True)
    dense_step(
        network, optimiser, next(shuffled_batches(splits["train"], 8, chance)), run.sampling, chance
    )
    batches = list(islice(shuffled_batches(splits["train"], 200, chance), steps))
    start = time.perf_counter()
    for queries in batches:
        dense_step(network, optimiser, queries, run.sampling, chance)
    training = 200 * steps / (time.perf_counter() - start)
    network.eval()
    start = time.perf_counter()
    with torch.inference_mode():
        for queries in batches:
            dense_logits(network, queries)
    return training, 200 * steps / (time.perf_counter() - start)


def train_epochs(run, model, splits):
    """The seconds of the last epoch, with loading and without validation."""
    train_as_usual(run, model, splits, timer := EpochTimer())
    return timer.seconds


def score(model, split):
    """evaluate.py's loop."""
    score_split(model, split, None, io.StringIO())


def peak_flops(dtype):
    """Of the matrix product that this machine does best."""
    square = torch.randn(2048, 2048).to(dtype)
    return 2 * 2048**3 / min(seconds(torch.mm, square, square) for _ in range(8))


def flops_a_phrase(run, model, splits):
    """In the matrix products of some training steps, and of scoring some photos."""
    data, network = GroundingData(splits["train"], splits["val"], run), deepcopy(model.network)
    batches = [data.train[plan] for plan in islice(data.plans, 5)]
    with FlopCounterMode(display=False) as training:
        for batch in batches:
            losses = criterion(run, model)(network.train().forward_training(batch), batch)
            sum(losses.values()).backward()
    asked = [splits["test"].queries(places) for places in splits["test"].scoring_batches()]
    with FlopCounterMode(display=False) as scoring:
        for queries in asked:
            network.eval()(queries)
    counted = ((training, batches), (scoring, asked))
    return [counter.get_total_flops() / sum(map(len, parts)) for counter, parts in counted]


def main(root, *overrides):
    print_hardware()
    dense = dense_rates(experiment(root, *SETTINGS, "trainer.accelerator=cpu"))
    for task, rate in zip(TASKS, dense, strict=True):
        report(f"Dense float32 {task} on the CPU", rate, "phrases/s")
    loop = ["trainer.max_epochs=2", "trainer.limit_val_batches=0", *overrides]
    for precision, dtype in {"32-true": torch.float32, "bf16-mixed": torch.bfloat16}.items():
        run = experiment(root, *SETTINGS, *loop, f"trainer.precision={precision}")
        if dtype == torch.bfloat16 and not has_bfloat16(run.device):
            print("This device has no bfloat16, so that path is not timed.")
            continue
        model, splits, _ = prepare(run)
        on_cpu = run.device.type == "cpu"
        needed = flops_a_phrase(run, model, splits) if on_cpu else (None, None)
        rates = (
            splits["train"].phrase_count / train_epochs(run, model, splits),
            splits["test"].phrase_count / seconds(score, model, splits["test"]),
        )
        for task, rate, base, flops in zip(TASKS, rates, dense, needed, strict=True):
            ratio, on_h100 = TASKS[task]
            report(f"CITE {precision} {task}", rate, "phrases/s", None if on_cpu else on_h100)
            report("  against dense", rate / base, "x", at_least=ratio)
            if on_cpu:
                peak = peak_flops(dtype)
                report("  matrix products a phrase", flops / 1e9, "GFLOP")
                report(f"  of this CPU's {peak / 1e9:.0f} GFLOP/s", 100 * rate * flops / peak, "%")
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
