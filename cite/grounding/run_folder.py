"""The folder that a run writes to, which no other run may overwrite."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cite.errors import CiteError
from cite.grounding.evaluation import METRICS

MODEL = "model"


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder for one run. A finished run's folder is refused, and so is a busy one."""
    lock = FileLock(folder / ".lock", timeout=0)
    _refuse_finished(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise CiteError(f"Another run is writing to {folder}. Choose another run_dir.") from None
    except OSError as error:
        raise CiteError(f"Cannot write to run_dir={folder}: {error.strerror}.") from error
    try:
        _refuse_finished(folder)
        yield
    finally:
        lock.release()
        (folder / ".lock").unlink(missing_ok=True)


def _refuse_finished(folder: Path) -> None:
    for name in (METRICS, MODEL, "config.json"):
        if (folder / name).exists():
            raise CiteError(
                f"{folder} already holds a run's results ({name}), and they are never overwritten. "
                "Choose another run_dir."
            )
