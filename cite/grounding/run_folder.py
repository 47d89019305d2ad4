"""The folder that a run writes to, which no other run may overwrite."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from cite.errors import CiteError, DamagedFileError, first_few, reason
from cite.storage import PARTIAL_SUFFIX, replacing

MODEL, SETTINGS, CHECKPOINT, LOGS = "model", "config.yaml", "last.ckpt", "logs"
METRICS, PREDICTIONS, EXAMPLES = "metrics.json", "predictions.jsonl", "examples.png"
NO_EFFECT = ("run_dir", "cache_dir", "logger")  # on a run's result


class AlreadyFinished(CiteError):
    """The folder holds the results of this very run."""


@contextmanager
def claim(folder: Path, settings: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Hold the folder for one run. Only a run with the same `settings` may continue another."""
    lock = FileLock(folder / ".lock", timeout=0)
    _check_contents(folder, settings)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise CiteError(f"Another run is writing to {folder}. Choose another run_dir.") from None
    except OSError as error:
        raise CiteError(f"Cannot write to run_dir={folder}: {error.strerror}.") from error
    try:
        _check_contents(folder, settings)
        for leftover in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):  # of a killed run
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        yield
    finally:
        lock.release()
        (folder / ".lock").unlink(missing_ok=True)


def write_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    with replacing(folder / SETTINGS, durable=True) as partial:
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        partial.write_text(text, "utf-8")


def read_settings(folder: Path) -> dict[str, Any]:
    """The settings that decide a run's result, by their dotted keys. Nothing is interpolated."""
    try:
        return deciding(yaml.safe_load((folder / SETTINGS).read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise DamagedFileError(f"Cannot read {folder / SETTINGS}: {reason(error)}.") from error


def deciding(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= deciding(value, f"{prefix}{key}.")
        elif f"{prefix}{key}" not in NO_EFFECT:
            flat[f"{prefix}{key}"] = value
    return flat


def _check_contents(folder: Path, settings: Mapping[str, Any] | None) -> None:
    held = [
        name for name in (METRICS, MODEL, CHECKPOINT, "config.json") if (folder / name).exists()
    ]
    if not held:
        return
    occupied = (
        f"{folder} already holds a run's results ({held[0]}), and they are never overwritten. "
        "Choose another run_dir."
    )
    if settings is None or not (folder / SETTINGS).exists():
        raise CiteError(occupied)
    before, now = read_settings(folder), deciding(settings)
    changed = [
        f"{key}={before.get(key)} (now {now.get(key)})"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    if METRICS in held:
        raise (CiteError if changed else AlreadyFinished)(occupied)
    if changed:
        raise CiteError(
            f"{folder} holds an unfinished run with different settings: {first_few(changed)}. "
            "Repeat that run's command to continue it, or choose another run_dir."
        )
