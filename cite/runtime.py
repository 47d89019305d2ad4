"""Choose the device and the precision, and spread photos over the cores."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from operator import length_hint
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info
from tqdm import tqdm

from cite import ranks
from cite.errors import CiteError, reason

log = logging.getLogger(__name__)

Precision = Literal["auto", "32-true", "bf16-mixed"]  # Lightning's names
EncoderPrecision = Literal["auto", "float32", "bfloat16", "int8"]

MAX_WORKERS = 16

_TURN = threading.RLock()


class Runtime(NamedTuple):
    """Where encoders run."""

    device: torch.device = torch.device("cpu")
    # The folder for the compiled graph that some settings describe. Without it, none is kept.
    graph_folder: Callable[[dict[str, Any]], Path] | None = None
    # Of a graph. It may be compiled later by a worker, which has only its share of the cores.
    threads: int | None = None


class NeedsMainProcess(Exception):
    """After a fork, CUDA refuses to work and OpenVINO's threads are gone."""


def require_main_process() -> None:
    """Before an encoder runs."""
    if get_worker_info():
        raise NeedsMainProcess


def choose_device(name: str = "auto") -> torch.device:
    wanted = {"auto": "cuda" if torch.cuda.is_available() else "cpu", "gpu": "cuda"}.get(name, name)
    try:
        probe = torch.empty(1, device=wanted)
        # Only a kernel shows whether this build of torch supports the card.
        probe.fill_(1).item()
    except (RuntimeError, AssertionError) as error:
        if name != "auto":
            raise CiteError(
                f"The device {name!r} is not available here ({reason(error)}). Use auto or cpu."
            ) from error
        log.warning(f"Using the CPU, since torch cannot use the GPU: {reason(error)}")
        return torch.device("cpu")
    return probe.device  # by number, since other threads do not share this one's current GPU


def one_pass_at_a_time(device: torch.device) -> AbstractContextManager[Any]:
    """Many threads decode photos, but a GPU has no memory for a large model's pass in each."""
    return nullcontext() if device.type == "cpu" else _TURN


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16 instructions; emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    wide = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def choose_precision(wanted: Precision, device: torch.device) -> Literal["32-true", "bf16-mixed"]:
    if wanted == "auto":
        return "bf16-mixed" if has_bfloat16(device) else "32-true"
    return wanted


def choose_encoder_precision(
    wanted: EncoderPrecision, device: torch.device, quantises: bool = True
) -> EncoderPrecision:
    """The fastest for `auto`. A model saved with one that this hardware lacks must still answer."""
    offered: dict[EncoderPrecision, bool] = {
        "int8": quantises and has_int8(device),
        "bfloat16": has_bfloat16(device),
    }
    usable = (name for name, has in offered.items() if has and wanted in ("auto", name))
    return next(usable, "float32")


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    enabled = choose_precision(precision, device) == "bf16-mixed"
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def progress[Item](
    items: Iterable[Item], label: str, unit: str, total: int | None = None
) -> Iterable[Item]:
    """A bar on standard error once the work proves long. A log file gets a line now and then."""
    interval = 0.5 if sys.stderr.isatty() else 30
    return tqdm(
        items,
        label,
        total,
        unit=unit,
        delay=3,
        mininterval=interval,
        maxinterval=60,
        smoothing=0.02,
        disable=not ranks.is_main(),
    )


def map_on_cores[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result]:
    """`map`, in order, with an item a core: much of a photo's work cannot use several."""
    cores = torch.get_num_threads()
    workers = min(cores, MAX_WORKERS, length_hint(items, cores))
    if workers <= 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(workers, initializer=_use_threads, initargs=(cores // workers,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


def _use_threads(count: int) -> None:
    torch.set_num_threads(count)
    torch.get_num_threads()  # applies the setting to this thread now


class Together:
    """Runs the items that threads bring at about the same time as one batch.

    While one thread waits for a GPU, the others decode their photos and queue them here.
    """

    def __init__(self, work: Callable[[Tensor], Sequence[Tensor]]) -> None:
        self.work = work
        self.waiting: deque[tuple[Tensor, Future[list[Tensor]]]] = deque()
        self.turn = threading.Lock()

    def __call__(self, item: Tensor) -> list[Tensor]:
        own: Future[list[Tensor]] = Future()
        self.waiting.append((item, own))
        with self.turn:
            if not own.done():
                taken = [self.waiting.popleft() for _ in range(len(self.waiting))]
                try:
                    outputs = self.work(torch.stack([item for item, _ in taken]))
                except BaseException as error:  # or the other threads would wait for ever
                    for _, future in taken:
                        future.set_exception(error)
                    raise
                for row, (_, future) in enumerate(taken):
                    future.set_result([output[row] for output in outputs])
        return own.result()
