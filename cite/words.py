"""The one spelling of a phrase that every part of the framework sees."""

import re
import unicodedata
from collections.abc import Callable, Iterable

WORD = re.compile(r"[^\W_]+")
# Soft hyphens and zero-width marks come along when text is pasted; phones curl apostrophes.
INVISIBLE = str.maketrans("\u2018\u2019", "''", "\u00ad\u200b\u200e\u200f\u2060\ufeff")


def normalise(text: str) -> str:
    """Remove differences of letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(INVISIBLE).casefold().split())


def split_words(text: str) -> list[str]:
    return WORD.findall(normalise(text))


def stems(text: str) -> list[str]:
    """The words without a final s, which is enough to match "dogs" with "dog"."""
    return [word.removesuffix("s") for word in split_words(text)]


def foreign_phrases(
    offered: Iterable[str], own_texts: Iterable[str], noun: Callable[[str], str] = str
) -> list[str]:
    """Those of another photo's phrases whose noun, by default the last word, no own text uses.

    They stand in for absent phrases. Annotators name only part of a photo, so a few are in it.
    """
    used = set(stems(" ".join(own_texts)))
    return [phrase for phrase in offered if used.isdisjoint(stems(noun(phrase))[-1:])]


def locate_phrases(phrases: list[list[str]], caption: list[str]) -> list[int | None]:
    """Where each phrase's words start in the caption's, or None if they are not in it.

    Longer phrases choose first, and each takes its first free place, so that "a man" is not
    found inside "a man's hat" when it also stands alone, and a repeated phrase moves on.
    """
    starts: list[int | None] = [None] * len(phrases)
    taken: set[int] = set()
    for which in sorted(range(len(phrases)), key=lambda which: -len(phrases[which])):
        words = phrases[which]
        spans = [
            range(at, at + len(words))
            for at in range(len(caption))
            if words and caption[at : at + len(words)] == words
        ]
        if spans:
            span = next((span for span in spans if taken.isdisjoint(span)), spans[0])
            starts[which] = span.start
            taken.update(span)
    return starts
