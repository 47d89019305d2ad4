"""Errors that are the user's to fix. Commands print them without a traceback."""

import re
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

EXTRA_NOTES = {
    "gensim": " (which takes git and a C compiler)",
    "hdf5": " (on Python 3.14, until h5py has a build for 3.15)",
    "onnx": " (on Python 3.14, until ONNX Runtime has a build for 3.15)",
}


class CiteError(Exception):
    """A mistake in the input or the settings; the message names the place and the fix."""


class PhotoError(CiteError):
    """A photo that cannot be used."""


class DamagedFileError(CiteError):
    """A file that CITE wrote is missing, cut short or altered."""


def catching[Item, Result](work: Callable[[Item], Result]) -> Callable[[Item], Result | PhotoError]:
    """For work on many photos, which goes on past one that cannot be read."""

    def attempt(item: Item) -> Result | PhotoError:
        try:
            return work(item)
        except PhotoError as error:
            return error

    return attempt


def first_few(items: Sequence[object], shown: int = 3) -> str:
    """List the start of `items` for a message, and count the rest."""
    listed = ", ".join(str(item) for item in items[:shown])
    return f"{listed} and {len(items) - shown:,} more" if len(items) > shown else listed


def in_bytes(count: float) -> str:
    from tqdm import tqdm

    return re.sub(r"(?<=\d)(?=[A-Za-z])", " ", tqdm.format_sizeof(count, "B"))


def reason(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def missing_extra(what: str, extra: str) -> CiteError:
    advice = f'In a clone of CITE: pip install ".[{extra}]"{EXTRA_NOTES.get(extra, "")}'
    return CiteError(f"{what} needs an extra. {advice}")


def import_extra(module: str, what: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(what, extra) from error
