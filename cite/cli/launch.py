"""Join the processes that torchrun or srun started, or start them."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import distributed

from cite import ranks
from cite.errors import CiteError
from cite.runtime import choose_device

# A rank may wait long for another's share of an extraction.
PATIENCE = timedelta(hours=24)


def asked_devices(trainer: dict[str, Any]) -> int:
    devices = trainer["devices"]
    return len(devices) if isinstance(devices, list) else int(devices)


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
def processes(trainer: dict[str, Any], in_sweep: bool) -> Iterator[Any]:
    """Yield the cluster, or None. `trainer` gets the real numbers of devices and nodes."""
    asked = asked_devices(trainer) * trainer.get("num_nodes", 1)
    cluster = find_cluster(asked)
    if in_sweep and (cluster or asked > 1):
        raise CiteError(
            "A sweep's job uses one device. Run the jobs side by side with hydra/launcher=joblib "
            "or submitit_slurm, or start each one alone, without -m, on several devices."
        )
    if cluster is None:
        if asked > 1:
            _start_here(trainer)
        yield None
        return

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
        yield cluster
    finally:
        distributed.destroy_process_group()


def _start_here(trainer: dict[str, Any]) -> NoReturn:
    """Run this same command once a device."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if trainer.get("num_nodes", 1) != 1:
        raise CiteError("Several nodes have to be started by torchrun or srun.")
    count = asked_devices(trainer)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        run.main(["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}", *sys.argv])
    except ChildFailedError:
        sys.exit(1)  # it has said why
    sys.exit(0)
