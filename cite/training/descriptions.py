"""Generate longer phrases, denials and wrong colours from the phrases of a photo's captions."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations
from random import Random

from cite.datasets import Phrase
from cite.words import normalise

LONGEST_LINK = 5  # words between two phrases that belong together
DETERMINER = re.compile(r"^(a|an|the|his|her|their|another|one) ")
# Each colour, and those that people might also call a thing of that colour.
CONFUSED = {
    "red": ("orange", "pink", "brown", "purple"),
    "orange": ("red", "yellow", "brown"),
    "yellow": ("orange",),
    "green": (),
    "blue": ("purple",),
    "purple": ("pink", "blue", "red"),
    "pink": ("red", "purple"),
    "brown": ("orange", "black", "red"),
    "black": ("gray", "brown"),
    "gray": ("white", "black"),
    "white": ("gray",),
}


def longer_phrases(phrases: Sequence[Phrase], count: int, chance: Random) -> list[Phrase]:
    """A caption that goes on after "a man", as in "a man in a red hat", still means the man."""
    by_caption = defaultdict(list)
    for phrase in phrases:
        by_caption[normalise(phrase.caption)].append(phrase)
    found = []
    for caption, mentioned in by_caption.items():
        spans = list(_spans(caption, mentioned))
        for place, (start, end, phrase) in enumerate(spans[:-1]):
            link = caption[end : spans[place + 1][0]].split()
            is_subject = (place == 0 and start < 12) or "people" in phrase.categories
            if is_subject and 0 < len(link) <= LONGEST_LINK and link[0] not in ("and", ","):
                last = min(len(spans) - 1, place + chance.choice([1, 1, 1, 2, 3]))
                text = caption[start : spans[last][1]]
                if chance.random() < 0.35:  # as people type
                    text = re.sub(r"\b(a|an|the) ", "", text)
                found.append(phrase._replace(text=text, caption=""))
    return chance.sample(found, min(count, len(found)))


def _spans(caption: str, phrases: Sequence[Phrase]) -> Iterator[tuple[int, int, Phrase]]:
    end = 0
    for phrase in phrases:
        text = normalise(phrase.text)
        if (start := caption.find(text, end)) >= 0:
            yield start, (end := start + len(text)), phrase


def by_colour(phrases: Sequence[Phrase], chance: Random) -> list[Phrase]:
    """From "a red hat": a green hat is absent, and another hat is the one that is not red."""
    coloured = [
        (words[0], words[1], phrase.boxes)
        for phrase in phrases
        if len(words := bare(phrase.text).split()) == 2
        and words[0] in CONFUSED
        and len(phrase.boxes) == 1
    ]
    if not coloured:
        return []
    said = normalise(" ".join(f"{p.text} {p.caption}" for p in phrases)).replace("grey", "gray")
    colour, noun, boxes = chance.choice(coloured)
    unseen = [other for other in CONFUSED if other not in said and other not in CONFUSED[colour]]
    found = [
        Phrase(f"{chance.choice(['a ', 'the ', ''])}{other} {noun}", [])
        for other in chance.sample(unseen, min(2, len(unseen)))
    ]
    if chance.random() < 0.3:
        found.append(Phrase(f"the {noun} that is {colour}", boxes))
    for (colour, noun, boxes), (other, same, others) in permutations(coloured, 2):
        if noun == same and other not in (colour, *CONFUSED[colour]) and boxes != others:
            denial = chance.choice(["that is not", "that isn't", "which is not"])
            found.append(Phrase(f"the {noun} {denial} {other}", boxes))
            return [*found, Phrase(f"the {noun} that is {other}", others)]
    return found


def bare(text: str) -> str:
    return DETERMINER.sub("", normalise(text))
