"""Join the processes that torchrun or srun started, or start them."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from cite import ranks
from cite.errors import CiteError
from cite.runtime import choose_device

# A rank may wait long for another's share of an extraction.
PATIENCE = timedelta(hours=24)
# A worker that fails says why. torchrun would add pages about its own view of that.
QUIET_TORCHRUN = """
import logging, sys
from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException, errors
logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
try:
    run.main(sys.argv[1:])
except (errors.ChildFailedError, SignalException):
    sys.exit(1)
"""


def asked_devices(trainer: dict[str, Any]) -> int:
    """On all nodes."""
    devices = trainer["devices"]
    return (len(devices) if isinstance(devices, list) else devices) * trainer.get("num_nodes", 1)


def find_cluster(asked: int) -> Any:
    """Lightning's view of the launcher, if that started several processes."""
    variables = os.environ
    by_torchrun = "RANK" in variables and int(variables.get("WORLD_SIZE", 1)) > 1
    # A batch script has SLURM_NTASKS too, though it runs one process unless it calls srun.
    tasks = variables.get("SLURM_STEP_NUM_TASKS", variables.get("SLURM_NTASKS") if asked > 1 else 1)
    if not by_torchrun and int(tasks or 1) == 1:
        return None
    from lightning.fabric.plugins import environments

    if by_torchrun:
        return environments.TorchElasticEnvironment()
    try:
        return environments.SLURMEnvironment(auto_requeue=False)
    except RuntimeError as error:
        raise CiteError("Give srun its tasks as --ntasks-per-node, not --ntasks.") from error


@contextmanager
def joined(cluster: Any, trainer: dict[str, Any]) -> Iterator[None]:
    """Be one of a cluster's processes. `trainer` gets the real numbers of devices and nodes."""
    asked = asked_devices(trainer)
    world = cluster.world_size()
    if asked not in (1, world, int(os.environ.get("LOCAL_WORLD_SIZE", world))):
        raise CiteError(f"{world} processes were started, and trainer.devices asks for {asked}.")
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    device = choose_device(trainer["accelerator"])
    if device.type == "cuda":
        listed = trainer["devices"] if isinstance(trainer["devices"], list) else range(world)
        torch.cuda.set_device(choose_device(f"cuda:{listed[cluster.local_rank()]}"))
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, rank=cluster.global_rank(), world_size=world, timeout=PATIENCE
    )
    try:
        per_node = 1 + max(ranks.gather(cluster.local_rank()))
        if not isinstance(trainer["devices"], list):
            trainer["devices"] = per_node
        trainer["num_nodes"] = world // per_node
        if not ranks.is_main():
            logging.getLogger("cite").setLevel(logging.ERROR)
        yield
    finally:
        distributed.destroy_process_group()


def start_processes(trainer: dict[str, Any], module: str, argument: str) -> bool:
    """Run `python -m module argument` once for each device. Says whether all succeeded."""
    if trainer.get("num_nodes", 1) != 1:
        raise CiteError("Several nodes have to be started by torchrun or srun.")
    count = asked_devices(trainer)
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
    # In a process of its own, since torchrun takes over the signals.
    command = [sys.executable, "-c", QUIET_TORCHRUN, "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={count}", "--module", module, argument]
    with subprocess.Popen(command, env=threads | dict(os.environ)) as launcher:
        try:
            return launcher.wait() == 0
        finally:
            launcher.terminate()
