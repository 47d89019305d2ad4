"""The folder that a run writes to, which no other run may overwrite."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from cite.datasets import DATASETS
from cite.errors import CiteError, DamagedFileError, first_few, reason
from cite.features.encoders import REGISTRIES as ENCODER_REGISTRIES
from cite.grounding.loading import EARLIER, TODAYS, is_bundled
from cite.storage import PARTIAL_SUFFIX, replacing

MODEL, SETTINGS, CHECKPOINT, LOGS = "model", "config.yaml", "last.ckpt", "logs"
METRICS, PREDICTIONS, EXAMPLES = "metrics.json", "predictions.jsonl", "examples.png"
TUNED_BACKBONE = "backbone.safetensors"  # until the saved model has its copy
LOCK = ".cite.lock"
RESULTS = (METRICS, MODEL, CHECKPOINT)
# Without the file that a run writes earlier, these are somebody else's.
WRITTEN_AFTER = {PREDICTIONS: MODEL, EXAMPLES: MODEL, TUNED_BACKBONE: CHECKPOINT}
NO_EFFECT = ("run_dir", "cache_dir", "logger", "workers")  # on a run's result
EARLIER_DEFAULTS = {
    "text.vectors": ("contexts", "captions"),
    "dataset.exhaustive": (None, False),
    "optim.patience": (None, 5),
}


class AlreadyFinished(CiteError):
    """The folder holds the results of this very run."""


@contextmanager
def claim(folder: Path, settings: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Hold the folder for one run. Only a run with the same `settings` may continue another.

    No file that is already there is replaced, unless it is that earlier run's.
    """
    lock = FileLock(folder / LOCK, timeout=0)
    _check_contents(folder, settings)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise CiteError(f"Another run is writing to {folder}. Choose another run_dir.") from None
    except OSError as error:
        raise CiteError(f"Cannot write to run_dir={folder}: {error.strerror}.") from error
    recorded = False
    try:
        _check_contents(folder, settings)
        for leftover in folder.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):  # of a killed run
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        if settings and not (folder / SETTINGS).exists():
            write_settings(folder, settings)
            recorded = True
        yield
    finally:
        # A run that failed with nothing to lose leaves the folder free for other settings.
        if recorded and not _held(folder, RESULTS):
            (folder / SETTINGS).unlink(missing_ok=True)
        lock.release()
        (folder / LOCK).unlink(missing_ok=True)


def write_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    with replacing(folder / SETTINGS, durable=True) as partial:
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        partial.write_text(text, "utf-8")


def read_settings(folder: Path) -> dict[str, Any]:
    """The settings that decide a run's result, by their dotted keys. Nothing is interpolated."""
    try:
        return deciding(_upgraded(yaml.safe_load((folder / SETTINGS).read_bytes())))
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{folder / SETTINGS} is not a run's ({reason(error)}).") from error


def _upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2.0, a detector or stored features stood in each of the encoders' three groups."""
    if settings.get("dataset", {}).get("name") == "table":
        settings["dataset"].setdefault("exhaustive", False)  # as it was up to 0.3.0
    if _starts_from_bundled(settings):
        settings["init_from"] = EARLIER
    if "features" in settings:
        return settings
    source = settings["regions"]["name"]
    if source not in ("detector", "stored"):
        return settings | {"features": {"name": "encoders"}}
    kept = {key: value for key, value in settings.items() if key not in ENCODER_REGISTRIES}
    return kept | {"features": {"name": source}}


def recorded_settings(folder: Path) -> dict[str, Any]:
    """Of the run that a folder holds, if it holds one."""
    with suppress(DamagedFileError):
        return read_settings(folder)
    return {}


def as_recorded(
    settings: dict[str, Any], recorded: Mapping[str, Any], typed: Sequence[str]
) -> dict[str, Any]:
    """A run that an earlier release began goes on with that release's defaults."""
    for key, (today, earlier) in EARLIER_DEFAULTS.items():
        group, name = key.split(".")
        is_default = key not in typed and dotted(settings).get(key, ...) == today
        if is_default and recorded.get(key) == earlier:
            settings = settings | {group: settings[group] | {name: earlier}}
    if _starts_from_bundled(settings):
        return settings | {"init_from": EARLIER if recorded.get("init_from") == EARLIER else TODAYS}
    return settings


def _starts_from_bundled(settings: Mapping[str, Any]) -> bool:
    return settings.get("init_from") == "bundled" and is_bundled("bundled")


def deciding(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults of what a component's config leaves out."""
    complete = {key: value for key, value in settings.items() if key not in NO_EFFECT}
    for group, registry in (ENCODER_REGISTRIES | {"dataset": DATASETS}).items():
        if kind := registry.classes.get(settings.get(group, {}).get("name")):
            complete[group] = kind.defaults() | settings[group]
    return dotted(complete)


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        flat |= dotted(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _held(folder: Path, names: Sequence[str]) -> list[str]:
    return [name for name in names if (folder / name).exists(follow_symlinks=False)]


def _check_contents(folder: Path, settings: Mapping[str, Any] | None) -> None:
    def refusal(name: str, kind: type[CiteError] = CiteError) -> CiteError:
        return kind(
            f"{folder} already holds {name}, and such files are never overwritten. "
            "Choose another run_dir."
        )

    held = _held(folder, (*RESULTS, "config.json", PREDICTIONS, EXAMPLES, TUNED_BACKBONE, SETTINGS))
    if not held or (settings is None and held == [SETTINGS]):  # an evaluation writes no settings
        return
    if settings is None or SETTINGS not in held:
        raise refusal(held[0])
    try:
        before, now = read_settings(folder), deciding(settings)
    except DamagedFileError:
        raise refusal(held[0]) from None
    changed = [
        f"{key}={before.get(key)} (now {now.get(key)})"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    if METRICS in held:
        raise refusal(METRICS, CiteError if changed else AlreadyFinished)
    if changed:
        raise CiteError(
            f"{folder} holds an unfinished run with different settings: {first_few(changed)}. "
            "Repeat that run's command to continue it, or choose another run_dir."
        )
    for name, earlier in WRITTEN_AFTER.items():
        if name in held and earlier not in held:
            raise refusal(name)
