"""Processes that build batches beside the main one."""

import multiprocessing
import os
import pickle
from dataclasses import dataclass
from typing import Any

from cite.errors import CiteError
from cite.training.settings import Experiment

MAX_WORKERS = 12


def count_workers(experiment: Experiment, is_stored: bool) -> int:
    """By default only on a GPU, which outruns one process, and if no encoder has to run."""
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    if experiment.workers and not can_fork:
        raise CiteError("Loader workers need a system that can fork. Set workers=0.")
    if experiment.workers is not None:
        return experiment.workers
    if not (experiment.device.type == "cuda" and is_stored and can_fork):
        return 0
    cores = (os.process_cpu_count() or 1) // experiment.devices_a_node
    return max(0, min(MAX_WORKERS, cores - 1))


@dataclass
class Undone:
    """A batch that needs an encoder, which a worker leaves to the main process."""

    plan: Any


@dataclass
class ByValue:
    """A batch that reaches the main process through the pipe.

    Left to torch, each of its tensors would take shared memory and a file descriptor.
    """

    batch: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self.batch),)
