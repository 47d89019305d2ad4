"""What the benchmarks share: building a run from overrides, and reporting against a target."""

import logging
import platform
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

from cite.training.config import compose
from cite.training.data import GroundingData
from cite.training.experiment import experiment_from
from cite.training.fit import build_trainer, fit

warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
torch.set_flush_denormal(True)  # as train.py does

missed = []


def experiment(root, *overrides):
    settings = {"dataset": {"name": "flickr30k", "root": root}, "detector_baseline": False}
    return experiment_from(compose("train", overrides, settings))


def criterion(run, model):
    return run.architecture.criterion(model.network.assigner)


def train_as_usual(run, model, splits, *callbacks):
    """A run's training loop, with its checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        trainer, schedule = build_trainer(run, Path(folder))
        trainer.callbacks.extend(callbacks)
        data = GroundingData(splits["train"], splits["val"], run)
        fit(trainer, schedule, run, model.network, criterion(run, model), data, is_trained=False)


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def print_hardware():
    capability = torch.backends.cpu.get_cpu_capability()
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    print(f"{name} {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())


def report(label, value, unit, at_least=None, at_most=None):
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    bound = at_most if at_least is None else at_least
    target = "" if bound is None else f"  (target {bound:g}: {'met' if met else 'MISSED'})"
    print(f"{label:<52}{value:>10.4g} {unit}{target}", flush=True)
    if not met:
        missed.append(label)


def finish():
    sys.exit(1 if missed else 0)
