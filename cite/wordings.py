"""How phrases are worded, and which classes they name. It needs only the standard library."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cite.reading import names_in, noun_of, plain_name, with_article

LETTER_RUN = re.compile(r"[^\W_]+[+#]*")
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
# "Printed circuit board" has 0.47 with "PCB", and "red blood cell" 0.41 with "platelets". Phrases
# that share only their initials, such as "red ball cap", stayed under this.
SAME_FIELD = 0.2
# After these, or after one letter, a full stop ends no phrase.
ABBREVIATIONS = "mr|mrs|ms|dr|st|mt|jr|sr|no|vs|approx|etc|ft|in|oz|lb"
FULL_STOP = re.compile(rf"\b(?:{ABBREVIATIONS}|[^\W\d])\.|(?<!\.)(\.)(?:\s|$)", re.IGNORECASE)
LONE_GREEK = re.compile(r"(?<![\u0370-\u03ff])[\u03b1-\u03c9](?![\u0370-\u03ff])")


class Match(NamedTuple):
    place: int  # among the classes
    plural: bool = False  # whether the phrase is the plural of the class's name
    described: bool = False  # whether the phrase says more, as "the leftmost pawn" does
    selection: Any = None  # what it says, if a `Selector` has read that


class Wordings:
    """Ignores case, punctuation, spacing, articles and number, and spells out acronyms."""

    def __init__(self, names: Sequence[str], expressions: bool = False) -> None:
        """With `expressions`, a phrase also matches if its subject is a class, or a family."""
        self.subjects = Wordings([*names, *families(names)]) if expressions else None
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

    def match(self, phrase: str, subject: str, cosines: Sequence[float]) -> Match | None:
        described = self.subjects and self.subjects.by_words(subject) and Match(0, described=True)
        return self.by_words(phrase) or described or self.by_meaning(phrase, cosines)

    def lacks(self, phrase: str) -> bool:
        """Whether the phrase is a bare name of something else. "A red car" is a car."""
        name = plain_name(phrase)
        return bool(name) and not (self.by_words(name) or self.by_words(noun_of(name)))

    def by_words(self, phrase: str) -> Match | None:
        words = _words(phrase)
        if match := self.exact.get(_plain(phrase)) or self.known.get("".join(words)):
            return match
        for plural in _plurals(words):
            if (match := self.known.get(plural)) and not match.plural:
                return match
        return self._by_initials(words)

    def is_coincidence(self, phrase: str, cosines: Sequence[float]) -> bool:
        """Whether the phrase has a class's initials, but nothing to do with any class."""
        names = (phrase, *names_in(phrase)) if max(cosines) < SAME_FIELD else ()
        return any(self._by_initials(_words(name)) for name in names)

    def _by_initials(self, words: Sequence[str]) -> Match | None:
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


def families(names: Sequence[str]) -> dict[str, list[str]]:
    """Classes that end in one noun, such as "pawn" for "white-pawn" and "black-pawn"."""
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault("".join(_words(name)[-1:]), []).append(name)
    return {
        noun: own
        for noun, own in found.items()
        if own[1:] and noun.isalpha() and all(_words(name)[1:] for name in own)
    }


def separate_phrases(text: str) -> list[str]:
    """Grounding DINO's prompts are lists: "cat . dog ." or "a cat. a dog.". Prose stays whole."""
    spaced = re.split(r"\s\.(?:\s|$)", text)
    marked = FULL_STOP.sub(lambda found: "\0" if found[1] else found[0], text.strip()).split("\0")
    is_list = not marked[-1] and all(len(part.split()) <= LONGEST_NAME for part in marked)
    is_prose = any(part.split()[2:] and part.strip()[0].isupper() for part in marked)
    pieces = spaced if spaced[1:] else marked if is_list and not is_prose else []
    phrases = [piece.strip(". \t\r\n") for piece in pieces if LETTER_RUN.search(piece)]
    return phrases if phrases[1:] else [text]


def scripts_of(text: str) -> set[str]:
    """As Unicode names its letters: LATIN, CYRILLIC, CJK. A lone Greek letter is a symbol."""
    letters = set(LONE_GREEK.sub("", unicodedata.normalize("NFKC", text).lower()))
    names = (unicodedata.name(letter, "UNKNOWN") for letter in letters if letter.isalpha())
    return {name.split()[0] for name in names} - {"MODIFIER"}


def unreadable(text: str, scripts: Sequence[str] | None) -> str:
    """Why a model that reads those scripts, or any for `None`, refuses the text; or ""."""
    foreign = set() if scripts is None else scripts_of(text) - set(scripts)
    if not foreign:
        return ""
    return (
        f"{text[:60]!r} has letters of the {min(foreign)} script, which this model cannot read. "
        "Ask in English, or train a model on phrases in that language."
    )


def as_caption(phrase: str) -> str:
    """As a detector's training had its names, which gains it 4 points of AP on COCO."""
    name = LEAD_IN.sub("", _plain(phrase), count=1)
    if len(name.split()) > LONGEST_NAME:
        return _plain(phrase)
    return f"a photo of {with_article(name)}"


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _words(text: str) -> list[str]:
    spaced = " ".join(LETTER_RUN.findall(text.casefold()))
    return LEAD_IN.sub("", spaced, count=1).split()


def _plurals(words: Sequence[str]) -> Iterator[str]:
    """Without spaces. The noun is the last word, or stands before "of"."""
    for place, word in enumerate(words):
        if words[place + 1 : place + 2] in ([], ["of"]) and len(word) > 1:
            for form in plurals_of(word):
                yield "".join([*words[:place], form, *words[place + 1 :]])


def is_plural(noun: str) -> bool:
    return bool(re.search("[^su]s$", noun)) or noun.endswith(tuple(IRREGULAR.values()))


def names_one(phrase: str) -> bool:
    """As "a red hat" does, and neither "hats" nor "the left hat"."""
    return bool(plain_name(phrase)) and not is_plural(noun_of(phrase))


def plurals_of(noun: str) -> list[str]:
    """Every form that it might have, the likeliest first."""
    forms = [noun.removesuffix(one) + many for one, many in IRREGULAR.items() if noun.endswith(one)]
    forms += [re.sub("(?<=[^aeiou])y$", "ies", noun), re.sub("([sxzo]|[cs]h)$", r"\1es", noun)]
    forms += [f"{noun}s", re.sub("fe?$", "ves", noun)]
    return [form for form in forms if form != noun]
