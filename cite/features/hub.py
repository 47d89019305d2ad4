"""Find a pretrained model's files, on the Hugging Face hub or in a folder."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

from cite.errors import CiteError, reason
from cite.storage import digest, file_digest

# In any list of patterns the weights come last. Those in safetensors hold no code.
SMALL_FILES = ("*.json", "*.txt", "*.model")
PATTERNS = (*SMALL_FILES, "model*.safetensors")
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


def snapshot(model: str, revision: str | None, patterns: tuple[str, ...] = PATTERNS) -> Snapshot:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = download(model, revision, patterns)
        return Snapshot(folder, folder.name)
    files = sorted(path for pattern in patterns for path in folder.glob(pattern))
    found = digest([(path.name, file_digest(path)) for path in files])
    if revision not in (None, found):
        raise CiteError(f"The files in {folder} are not those that the model was trained with.")
    return Snapshot(folder, found)


@cache
def download(model: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """A hub repository's folder. What is already downloaded needs no network."""
    from huggingface_hub import constants, snapshot_download

    # Mirrors advise a timeout of decades, which overflows in the client when it connects.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)
    options: dict[str, Any] = {"revision": revision, "allow_patterns": list(patterns)}
    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(model, local_files_only=True, **options))
        if any(folder.glob(patterns[-1])):
            return folder
    try:
        return Path(snapshot_download(model, **options))
    except Exception as error:  # the hub client lets its HTTP library's errors through
        raise CiteError(
            f"{model} is no folder, and cannot be downloaded from the Hugging Face hub "
            f"({reason(error)}). Check the name and the connection."
        ) from error


def load_pretrained(kind: Any, folder: Path, **options: Any) -> Any:
    """`kind.from_pretrained`, quietly, and without running any code from the folder."""
    from safetensors import SafetensorError
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        return kind.from_pretrained(folder, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError, UnpicklingError) as error:
        raise CiteError(f"Cannot load the model in {folder}: {reason(error)}") from error
