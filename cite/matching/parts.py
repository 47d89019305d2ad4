"""A caption taken apart into entities and the relations between them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from cite.errors import CiteError


class Entity(NamedTuple):
    phrase: str  # what the detector is asked for, such as "a gray dog"
    name: str  # "dog"
    attributes: tuple[str, ...] = ()  # ("gray",)


class Relation(NamedTuple):
    subject: int  # into the entities
    text: str
    object: int | None = None  # none for a verb that stands alone

    @property
    def members(self) -> tuple[int, ...]:
        return (self.subject,) if self.object is None else (self.subject, self.object)


class Parts(NamedTuple):
    entities: tuple[Entity, ...] = ()
    relations: tuple[Relation, ...] = ()

    def triplet(self, relation: Relation) -> str:
        """A relation with its entities, as one text."""
        subject, *rest = (self.entities[member].phrase for member in relation.members)
        return " ".join([subject, relation.text, *rest])


class Decomposer(Protocol):
    def decompose(self, caption: str) -> Parts: ...


def from_triplets(triplets: Iterable[str | Sequence[str]]) -> Parts:
    """From "subject,relation,object" texts, or sequences of the three. The object may be empty."""
    places: dict[str, int] = {}
    relations = []
    for triplet in triplets:
        pieces = triplet.split(",") if isinstance(triplet, str) else triplet
        words = [piece.strip() for piece in pieces]
        if len(words) != 3 or not all(words[:2]):
            raise CiteError(f"{triplet!r} is not a triplet such as man,hold,sign.")
        subject, *rest = (places.setdefault(name, len(places)) for name in words[::2] if name)
        relations.append(Relation(subject, words[1], *rest))
    return Parts(tuple(Entity(name, name) for name in places), tuple(dict.fromkeys(relations)))
