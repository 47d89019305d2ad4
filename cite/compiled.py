"""OpenVINO's compiled graphs in the cache. No torch is needed, so they can load while it does."""

import json
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import xxhash
from platformdirs import user_cache_path

GRAPHS, ABOUT = "graphs", "about.json"

_preloading: dict[Path, Future[Any]] = {}


def cache_folder(chosen: Path | None = None) -> Path:
    folder = chosen or os.environ.get("CITE_CACHE") or user_cache_path("cite")
    return Path(folder).expanduser().absolute()


def import_openvino() -> Any:
    """Without its model converter, whose import reports to an analytics service."""
    converter = "openvino.tools.ovc"
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[converter]


def file_name(graph: bytes) -> str:
    """A graph is named by its checksum."""
    return f"{xxhash.xxh3_128_hexdigest(graph)}.graph"


def load_graph(folder: Path, options: dict[str, Any]) -> Any:
    """None if the folder has no whole one."""
    return _preloading.pop(folder).result() if folder in _preloading else _read(folder, options)


def _read(folder: Path, options: dict[str, Any]) -> Any:
    for path in folder.glob("*.graph"):
        with suppress(OSError, RuntimeError):
            if file_name(graph := path.read_bytes()) == path.name:
                return import_openvino().Core().import_model(graph, "CPU", options)
    return None


def preload_detector() -> None:
    """Start on the graphs that a detector used last. Importing torch leaves a core idle."""
    latest = {}
    with suppress(OSError, ValueError, KeyError):  # a wrong guess only costs time
        notes = cache_folder().glob(f"{GRAPHS}/*/{ABOUT}")
        for note in sorted(notes, key=lambda note: note.stat().st_mtime):
            settings = json.loads(note.read_bytes())
            if settings["name"] == "detector":
                latest[settings["stage"]] = note.parent, settings["options"]
    if latest:
        import_openvino()
        pool = ThreadPoolExecutor(1)
        for folder, options in latest.values():
            _preloading[folder] = pool.submit(_read, folder, options)
        pool.shutdown(wait=False)
