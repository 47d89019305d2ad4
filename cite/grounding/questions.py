"""What users ask of a photo, checked before any work."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from cite.errors import CiteError
from cite.grounding.examples import Example
from cite.tiles import MOST_TILES
from cite.wordings import separate_phrases
from cite.words import normalise

MAX_CHARACTERS = 10_000  # of a phrase or a caption
PHRASES_AT_ONCE = 256  # also the most that one caption may have

type Prompt = str | Example
type Prompts = Prompt | Iterable[Prompt]


@dataclass(frozen=True)
class Question:
    phrases: list[Any]  # of `Prompt`
    caption: str = ""


def questions_for(count: int, phrases: Any, caption: Any, top: int) -> list[Question]:
    listed = _listed(phrases)
    shared = not listed or not all(isinstance(item, list | tuple) for item in listed)
    captions = caption if isinstance(caption, list | tuple) else [caption] * count
    each = [listed] * count if shared else listed
    for name, given in {"lists of phrases": each, "captions": captions}.items():
        if len(given) != count:
            raise CiteError(f"There are {count} photos, but {len(given)} {name}.")
    return [check_question(*pair, top) for pair in zip(each, captions, strict=True)]


def _listed(phrases: object) -> list:
    several = isinstance(phrases, Iterable) and not isinstance(phrases, str | bytes)
    return list(phrases) if several else [phrases]  # type: ignore[call-overload]


def check_question(phrases: Prompts, caption: str | None = None, top: int = 1) -> Question:
    prompts = _listed(phrases)
    for number, text in enumerate(prompts, start=1):
        if isinstance(text, Example):
            continue
        check_text(text, f"Phrase {number}")
        if not normalise(text):
            raise CiteError(f"Phrase {number} is empty. Say what to look for, such as 'a red hat'.")
    prompts = [
        part
        for one in prompts
        for part in (separate_phrases(one) if isinstance(one, str) else [one])
    ]
    if caption:
        check_text(caption, "The caption")
        if len(prompts) > PHRASES_AT_ONCE:
            raise CiteError(f"A caption can have at most {PHRASES_AT_ONCE} phrases.")
    if not isinstance(top, int) or top < 1:
        raise CiteError(f"top must be a whole number of at least 1, not {top!r}.")
    return Question(prompts, caption or "")


def check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise CiteError(f"{name} must be text, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise CiteError(f"{name} has more than {MAX_CHARACTERS:,} characters.")
    if re.search("[\ud800-\udfff]", text):  # how Python holds bytes that it could not decode
        raise CiteError(f"{name} is not valid Unicode. Check the encoding that it was typed in.")


def check_threshold(threshold: Any) -> None:
    if threshold is not None and not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
        raise CiteError(f"The threshold is a probability from 0 to 1, not {threshold!r}.")


def check_tiles(tiles: object) -> None:
    if type(tiles) is not int or not 0 <= tiles <= MOST_TILES:
        raise CiteError(f"tiles must be a whole number from 0 to {MOST_TILES}, not {tiles!r}.")
