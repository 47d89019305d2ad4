"""Files that are written whole or not at all, and that show when they have been damaged."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cite.errors import CiteError, DamagedFileError, reason

Tensors = dict[str, Tensor]

PARTIAL_SUFFIX = ".partial"


def digest(*values: object) -> str:
    """A key for anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def tensors_digest(tensors: Tensors) -> str:
    state = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            state.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a name to write a file or folder to, and move it to `path` once it is complete.

    What is `durable` reaches the disk first, so that it survives a power cut.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for written in filter(Path.is_file, [partial, *partial.rglob("*")] if durable else []):
            with written.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise CiteError(f"Cannot write {path}: {reason(error)}.") from error
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        elif partial.exists():
            partial.unlink()


def write_json(path: Path, value: object) -> None:
    with replacing(path) as partial:
        partial.write_text(
            json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", "backslashreplace"
        )


def write_tensors(path: Path, tensors: Tensors) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as partial:
        save_file(tensors, partial, {"checksum": tensors_digest(tensors)})
        # safetensors makes files private; colleagues who can read the folder should read these.
        partial.chmod(path.parent.stat().st_mode & 0o666)


def read_tensors(path: Path, verify: bool = True) -> Tensors:
    """Memory-map a file from `write_tensors`. Verifying reads all of it."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checksum = (file.metadata() or {}).get("checksum")
    except (OSError, SafetensorError) as error:
        raise DamagedFileError(f"{path} is missing or damaged ({reason(error)}).") from error
    if verify and checksum != tensors_digest(tensors):
        raise DamagedFileError(f"{path} is damaged: its contents do not match its checksum.")
    return tensors


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source)
    except OSError:  # another disk, or one without links
        shutil.copyfile(source, destination)


def pack_json(value: object) -> Tensor:
    """Hold words or dictionaries in a tensor, so that a fitted state is one file."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def unpack_json(packed: Tensor) -> Any:
    return json.loads(packed.cpu().numpy().tobytes())
