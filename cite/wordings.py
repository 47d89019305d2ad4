"""Tell which of a model's classes a phrase names. It needs only the standard library."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

WORD = re.compile(r"[^\W_]+[+#]*")
LEAD_IN = re.compile(
    r"((an? )?(photo|picture|image) of )?((all|any|each|every|some) (of )?)?((an?|the) )?"
)
IRREGULAR = {"child": "children", "foot": "feet", "goose": "geese", "man": "men", "mouse": "mice"}
IRREGULAR |= {"person": "people", "tooth": "teeth"}
SHORTEST_ACRONYM = 3
# Words that give an acronym no letter: "child at table" does not spell out CAT.
LINKS = {"a", "an", "the", "and", "or", "of", "in", "on", "at", "by", "to", "for", "with", "under"}
LONGEST_NAME = 6  # words; a longer phrase needs all the tokens that a detector reads
# The cosine of two phrases' embeddings. In OWL-ViT, "sofa" and "couch" have 0.95, "bike" and
# "bicycle" 0.88, and "man" and "woman" 0.78.
SYNONYMS = 0.85


class Match(NamedTuple):
    place: int  # among the classes
    plural: bool = False  # whether the phrase is the plural of the class's name


class Wordings:
    """Ignores case, punctuation, spacing, articles and number, and spells out acronyms."""

    def __init__(self, names: Sequence[str]) -> None:
        self.words = [_words(name) for name in names]
        self.exact = {_plain(name): Match(place) for place, name in enumerate(names)}
        self.known: dict[str, Match] = {}
        for place, words in enumerate(self.words):
            self.known.setdefault("".join(words), Match(place))
        for place, words in enumerate(self.words):
            for plural in _plurals(words):
                self.known.setdefault(plural, Match(place, plural=True))
        self.known.pop("", None)
        self.acronyms = {
            name.casefold(): Match(place)
            for place, name in enumerate(names)
            if name.isupper() and len(name) >= SHORTEST_ACRONYM
        }

    def by_words(self, phrase: str) -> Match | None:
        words = _words(phrase)
        if match := self.exact.get(_plain(phrase)) or self.known.get("".join(words)):
            return match
        for plural in _plurals(words):
            if (match := self.known.get(plural)) and not match.plural:
                return match
        initials = "".join(word[0] for word in words)
        return self.acronyms.get(initials) if LINKS.isdisjoint(words) else None

    def by_meaning(self, phrase: str, cosines: Sequence[float]) -> Match | None:
        """A synonym, given the phrase's cosine with each class.

        Embeddings hardly tell apart "grey car" and "white car", codes, or other scripts.
        """
        place = max(range(len(cosines)), key=cosines.__getitem__)
        words, own = _words(phrase), self.words[place]
        letters = "".join([*words, *own])
        comparable = letters.isascii() and letters.isalpha() and set(words).isdisjoint(own)
        return Match(place) if comparable and cosines[place] >= SYNONYMS else None


def as_caption(phrase: str) -> str:
    """As a detector's training had its names, which gains it 4 points of AP on COCO."""
    name = LEAD_IN.sub("", _plain(phrase), count=1)
    if len(name.split()) > LONGEST_NAME:
        return _plain(phrase)
    return f"a photo of {'an' if name.startswith(tuple('aeiou')) else 'a'} {name}"


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _words(text: str) -> list[str]:
    spaced = " ".join(WORD.findall(text.casefold()))
    return LEAD_IN.sub("", spaced, count=1).split()


def _plurals(words: Sequence[str]) -> Iterator[str]:
    """Without spaces. The noun is the last word, or stands before "of"."""
    for place, word in enumerate(words):
        if words[place + 1 : place + 2] in ([], ["of"]) and len(word) > 1:
            forms = [f"{word}s", re.sub("(?<=[^aeiou])y$", "ies", word)]
            forms += [re.sub("([sxzo]|[cs]h)$", r"\1es", word), re.sub("fe?$", "ves", word)]
            forms += [
                word.removesuffix(one) + many
                for one, many in IRREGULAR.items()
                if word.endswith(one)
            ]
            for form in forms:
                if form != word:
                    yield "".join([*words[:place], form, *words[place + 1 :]])
