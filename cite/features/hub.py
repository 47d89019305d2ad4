"""Find a pretrained model's files, on the Hugging Face hub or in a folder."""

import json
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from cite.errors import CiteError, first_few, reason
from cite.storage import Tensors, digest, file_digest

# In any list of patterns the weights come last. Those in safetensors hold no code.
SMALL_FILES = ("*.json", "*.txt", "*.model")
PATTERNS = (*SMALL_FILES, "model*.safetensors")
PICKLED = "pytorch_model*.bin"  # of which only the tensors are read
LONGEST_WAIT = 86_400  # seconds


class Snapshot(NamedTuple):
    folder: Path
    revision: str  # the hub's commit, or a digest of a local folder

    @property
    def model_type(self) -> str:
        """As transformers names it, or "" for another kind of folder."""
        try:
            return json.loads((self.folder / "config.json").read_bytes())["model_type"]
        except OSError, ValueError, KeyError, TypeError:
            return ""


def snapshot(
    model: str, revision: str | None, patterns: tuple[str, ...] = PATTERNS, or_pickled: bool = False
) -> Snapshot:
    choices = [patterns, *[(*patterns[:-1], PICKLED)] * or_pickled]
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = download(model, revision, *choices)
        return Snapshot(folder, folder.name)
    patterns = next((own for own in choices if any(folder.glob(own[-1]))), patterns)
    files = sorted(path for pattern in patterns for path in folder.glob(pattern))
    found = digest([(path.name, file_digest(path)) for path in files])
    if revision not in (None, found):
        raise CiteError(f"The files in {folder} are not those that the model was trained with.")
    return Snapshot(folder, found)


@cache
def download(model: str, revision: str | None, *choices: tuple[str, ...]) -> Path:
    """A hub repository's folder, by the first list of patterns whose weights it has.

    What is already downloaded needs no network.
    """
    from huggingface_hub import constants, snapshot_download

    # Mirrors advise a timeout of decades, which overflows in the client when it connects.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)
    fetch = partial(snapshot_download, model, revision=revision)
    for patterns in choices:
        with suppress(OSError, ValueError):
            folder = Path(fetch(allow_patterns=list(patterns), local_files_only=True))
            if any(folder.glob(patterns[-1])):
                return folder
    try:
        for patterns in choices:
            if any((folder := Path(fetch(allow_patterns=list(patterns)))).glob(patterns[-1])):
                break
    except Exception as error:  # the hub client lets its HTTP library's errors through
        raise CiteError(
            f"{model} is no folder, and cannot be downloaded from the Hugging Face hub "
            f"({reason(error)}). Check the name and the connection."
        ) from error
    return folder


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(PATTERNS[-1])) or sorted(folder.glob(PICKLED))


def read_weights(folder: Path) -> Tensors:
    if not (paths := weight_files(folder)):
        raise CiteError(f"{folder} has no model.safetensors or pytorch_model.bin.")
    weights: Tensors = {}
    for path in paths:
        try:
            is_pickled = path.suffix == ".bin"
            weights |= torch.load(path, "cpu", weights_only=True) if is_pickled else load_file(path)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise CiteError(f"{path} is damaged, or holds more than tensors.") from error
    return weights


def load_pretrained(kind: Any, folder: Path, **options: Any) -> Any:
    """`kind.from_pretrained`, quietly, and without running any code from the folder."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        return kind.from_pretrained(folder, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError, UnpicklingError) as error:
        raise CiteError(f"Cannot load the model in {folder}: {reason(error)}") from error


def load_network(
    kind: Any, folder: Path, unused: tuple[str, ...] = (), advice: str = "", **options: Any
) -> Any:
    """transformers leaves a layer random if the file lacks it. Only the `unused` may be."""
    network, loaded = load_pretrained(kind, folder, output_loading_info=True, **options)
    if missing := sorted(key for key in loaded["missing_keys"] if not key.startswith(unused)):
        raise CiteError(f"The weights in {folder} lack {first_few(missing)}.{advice}")
    return network
