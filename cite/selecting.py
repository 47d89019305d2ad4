"""Single out some objects of a class, by the position, size or relation that a phrase states.

It serves a network that knows only the classes' names, and needs only the standard library.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from cite.layouts import (
    ABOVE,
    BEHIND,
    IN_FRONT,
    LEFT_OF,
    NEAR,
    ON,
    ORDERINGS,
    RIGHT_OF,
    UNDER,
    WITH,
    Placed,
    Relation,
)
from cite.reading import NAME, ROLE, ROLES, names_in, read
from cite.wordings import Match, Wordings, families

LEFT_OUT = -10  # added to the logit of the box that stands in where no object fits
# The words below are each the first of their role.
IDLE = {"a", "the", "that", "is", ",", "please", "us", "picture", "most", "side", "corner", "one"}
IDLE |= {"of", "in", "on", "at", "to", "from", "for", "sitting", "standing", "lying", "located"}
ANYWHERE = Relation(lambda a, b: True, lambda a, b: False, [])
RELATED = {"left": LEFT_OF, "right": RIGHT_OF, "above": ABOVE, "under": UNDER, "behind": BEHIND}
RELATED |= {"front": IN_FRONT, "by": NEAR, "top": ON, "with": WITH, "holding": WITH}
RELATED |= {"wearing": WITH, "without": WITH, "nearest": ANYWHERE, "farthest": ANYWHERE}
DISTANCES = {"nearest": "front", "farthest": "back"}
SIZES = {"big": "largest", "large": "largest", "small": "smallest", "little": "smallest"}
SIZES |= {"tall": "tallest", "short": "shortest"}
PLACES = {"first": 0, "second": 1, "third": 2, "fourth": 3, "fifth": 4}
NUMBERS = {"two": 2, "three": 3}


class Selection(NamedTuple):
    subjects: list[int]  # classes
    landmarks: Sequence[int] = ()
    relation: str = ""  # in RELATED
    denied: bool = False  # the relation
    orderings: Sequence[str] = ()  # in ORDERINGS, or "middle"; several add up, as "top left" does
    place: int = 0
    number: int | None = 1  # none for a bare plural

    @property
    def takes_all(self) -> bool:
        return not (self.relation or self.orderings)

    def choose(
        self, objects: Sequence[Placed], landmarks: Sequence[Placed], detecting: bool
    ) -> list[int]:
        """Into the objects. Of several that are so related, `ground` takes the closest."""
        rows = self._related(objects, landmarks) if self.relation else list(range(len(objects)))
        if not (rows and self.orderings):
            takes_several = detecting and RELATED.get(self.relation) is not ANYWHERE
            return rows if takes_several and self.number == 1 else rows[: self.number]
        centre = fmean(objects[row].x for row in rows), fmean(objects[row].y for row in rows)

        def key(row: int) -> float:
            box = objects[row]
            return sum(
                math.dist((box.x, box.y), centre) if word == "middle" else ORDERINGS[word].key(box)
                for word in self.orderings
            )

        rows.sort(key=key)
        if self.number is None:
            return [row for row in rows if 2 * key(row) <= key(rows[0]) + key(rows[-1])]
        return rows[self.place : self.place + self.number]

    def _related(self, objects: Sequence[Placed], landmarks: Sequence[Placed]) -> list[int]:
        relation, ranks = RELATED[self.relation], {}
        for row, box in enumerate(objects):
            fitting = [
                (not relation.holds(box, other), math.dist((box.x, box.y), (other.x, other.y)))
                for other in landmarks
                if other != box and not relation.fails(box, other)
            ]
            if bool(fitting) != self.denied:
                ranks[row] = min(fitting, default=(False, 0))
        return sorted(ranks, key=ranks.__getitem__, reverse=self.relation == "farthest")


class Selector:
    """It takes a phrase only if it understands every word."""

    def __init__(self, names: Sequence[str]) -> None:
        kin = families(names)
        self.wordings = Wordings([*names, *kin])
        self.classes = [[place] for place in range(len(names))]
        self.classes += [list(map(names.index, own)) for own in kin.values()]

    def match(self, phrase: str) -> Match | None:
        found = self.parse(phrase)
        return found and Match(found.subjects[0], found.number != 1, True, found)

    def parse(self, phrase: str) -> Selection | None:
        names, (before, between, *after) = _outline(phrase)
        size, _, rest = names[0].partition(" ")
        if size in SIZES and not self._classes(names[0]):
            names[0], before = rest, [SIZES[size], *before]
        subjects, *landmarks = (self._classes(name.removeprefix("other ")) for name in names)
        if not all([subjects, *landmarks]) or after[1:] or (after and set(after[0]) - IDLE):
            return None
        named = self.wordings.by_words(names[0])  # "scissors" may be a class's own name
        found = Selection(subjects, number=None if named and named.plural else 1)
        if not landmarks:
            return _ordered(found, before + between)
        said = [word for word in between if word not in {*IDLE, "not"}]
        relation = " ".join(said) or ("top" if {"on", "in"} & set(between) else "")
        denied = ("not" in between) != (relation == "without")
        if relation not in RELATED or (denied and RELATED[relation] is ANYWHERE):
            return None
        related = found._replace(landmarks=landmarks[0], relation=relation, denied=denied)
        return _ordered(related, before)

    def _classes(self, name: str) -> list[int]:
        match = self.wordings.by_words(name)
        return self.classes[match.place] if match else []


def match_class(
    wordings: Wordings, selector: Selector | None, phrase: str, cosines: Sequence[float]
) -> Match | None:
    """The class that a phrase asks for, given its cosine with each."""
    if wordings.is_coincidence(phrase, cosines):
        return None
    match = wordings.match(phrase, names_in(phrase)[0], cosines)
    return match or (selector.match(phrase) if selector else None)


def _outline(phrase: str) -> tuple[list[str], list[list[str]]]:
    """Its names, and the words before, between and after them."""
    names: list[str] = []
    parts: list[list[str]] = [[]]
    for token in read(phrase):
        word = token.text or ROLES[token.role - NAME - 1][0]
        if token.role == NAME:
            if spaces := token.text.count(" "):  # its own words came before it
                del parts[-1][-spaces - 1 :]
            names, parts = [*names, token.text], [*parts, []]
        elif token.role == ROLE["find"]:
            names, parts = [], [[]]  # all that came before only led up to the request
        else:
            parts[-1].append(word)
    return (names, parts) if names else ([""], [[], []])


def _ordered(found: Selection, words: list[str]) -> Selection | None:
    said = [word for word in words if word not in IDLE]
    if said[-2:] == ["farthest", "through"]:  # "farthest away"
        said.pop()
    orderings = [word for word in said if word in (*ORDERINGS, "middle")]
    if not orderings:
        orderings = [DISTANCES[word] for word in said if word in DISTANCES]
    elif "farthest" in said and "from" in words:  # the other side may be meant
        return None
    for word in said:
        if word in PLACES:
            found, orderings = found._replace(place=PLACES[word]), orderings or ["left"]
        elif word in NUMBERS:
            found = found._replace(number=NUMBERS[word])
        elif word not in (*orderings, *DISTANCES) and not (word == "last" and "on" in words):
            return None
    return found._replace(orderings=orderings)
