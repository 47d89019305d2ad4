"""Errors that are the user's to fix. Commands print them without a traceback."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class CiteError(Exception):
    """A mistake in the input or the settings; the message names the place and the fix."""


class PhotoError(CiteError):
    """A photo that cannot be used."""


class DamagedFileError(CiteError):
    """A file that CITE wrote is missing, cut short or altered."""


def catching(work: Callable[[Item], Result]) -> Callable[[Item], Result | PhotoError]:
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


def reason(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def missing_extra(what: str, extra: str) -> CiteError:
    return CiteError(f'{what} needs an extra. In a clone of CITE: pip install ".[{extra}]"')
