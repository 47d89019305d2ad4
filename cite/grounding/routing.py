"""Send each query to the network that knows its phrase.

A model that was trained on a few classes answers only their wordings. Every other phrase goes to
the model that it started from, unchanged, so nothing is forgotten.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cite.grounding.saved import Model
from cite.grounding.selected import selected_instances
from cite.model import Answers, Detected, Instances, Outputs, Queries, decode_instances
from cite.phrases import Phrases
from cite.selecting import Selection
from cite.tiles import NO_DETAIL, Detail
from cite.wordings import Match, as_caption


class Reader(NamedTuple):
    """The model that answers a phrase, and the class that it takes the phrase for."""

    model: Model
    match: Match | None = None


def readers(
    model: Model,
    texts: Sequence[str],
    features: Callable[[Sequence[str]], Phrases],
    detecting: bool,
) -> list[Reader]:
    """For canonical phrases. Only a model with classes asks for their features."""
    if not (model.config.classes and texts):
        return [Reader(model.detector_of(text) if detecting else model) for text in texts]
    others = readers(model.base or model.zero_shot, texts, features, detecting)
    matches = model.vocabulary.match(texts, features(texts))
    return [Reader(model, m) if m else other for m, other in zip(matches, others, strict=True)]


def detail_for(found: Sequence[Reader], detecting: bool) -> Detail:
    """What those models take from a photo."""
    models = {id(reader.model): reader.model for reader in found}.values()
    return reduce(or_, (model.detail(detecting) for model in models), NO_DETAIL)


class Route(NamedTuple):
    model: Model
    rows: Tensor  # among all the queries
    queries: Queries
    selections: dict[int, Selection]  # of those queries that say more than their network reads

    def instances(self, detecting: bool) -> Instances:
        if not self.selections:
            return self.model.instances(self.queries)
        return selected_instances(self.model, self.queries, self.selections, detecting)

    def outputs(self) -> Outputs:
        if not self.selections:
            return self.model.outputs(self.queries)
        return self.instances(detecting=False).best_stands_for_presence()


def routes(model: Model, queries: Queries, detecting: bool) -> Iterator[Route]:
    found = readers(model, queries.texts, lambda _: queries.phrases, detecting)
    for own in {id(reader.model): reader.model for reader in found}.values():
        is_own = torch.tensor([reader.model is own for reader in found])
        rows = is_own[queries.phrase_of].nonzero()[:, 0]
        part = queries if len(rows) == len(queries) else queries.select(rows)
        matches = enumerate(found[phrase].match for phrase in part.phrase_of.tolist())
        selections = {query: m.selection for query, m in matches if m and m.selection}
        if own.config.classes and own.words:
            texts = [
                own.vocabulary.texts[match.place]
                if by is own and match and not match.described
                else text
                for text, (by, match) in zip(part.texts, found, strict=True)
            ]
            part = replace(part, texts=texts)
        elif own.config.classes:
            places = torch.tensor([reader.match.place if reader.match else 0 for reader in found])
            known = own.vocabulary
            part = replace(
                part, texts=known.texts, phrases=known.phrases, phrase_of=places[part.phrase_of]
            )
        elif detecting and own.captions:
            texts = [as_caption(text) for text in part.texts]
            part = replace(part, phrases=own.captions.features(texts))
        tiles = own.detail(detecting).most_tiles
        photos = [photo if tiles(photo.size) else photo.untiled() for photo in part.photos]
        yield Route(own, rows, replace(part, photos=photos), selections)


@dataclass
class Grounded:
    """The outputs of each route's network."""

    parts: list[tuple[Route, Outputs]]

    @classmethod
    def of(cls, model: Model, queries: Queries) -> Grounded:
        found = routes(model, queries, detecting=False)
        return cls([(route, route.outputs()) for route in found])

    def answers(self, top: int = 1, distinct: bool = False, captions: bool = False) -> Answers:
        parts = [
            route.model.decode(outputs.with_captions() if captions else outputs, top, distinct)
            for route, outputs in self.parts
        ]
        return Answers(*map(self._in_order, zip(*parts, strict=True)))

    def of_each(self, values: Callable[[Model, Queries], Tensor]) -> Tensor:
        return self._in_order([values(route.model, route.queries) for route, _ in self.parts])

    def _in_order(self, parts: Sequence[Tensor]) -> Tensor:
        """Shorter rows end in zeros."""
        if len(parts) == 1:
            return parts[0]
        order = torch.cat([route.rows for route, _ in self.parts]).argsort()
        rows = [row for part in parts for row in part]
        return (pad_sequence(rows, batch_first=True) if rows[0].ndim else torch.stack(rows))[order]


def detect_queries(model: Model, queries: Queries, threshold: float | None = None) -> Detected:
    """Without a threshold, each phrase has that of the model which answers it."""
    parts = []
    for route in routes(model, queries, detecting=True):
        found = decode_instances(route.instances(detecting=True), route.model.detection, threshold)
        parts.append(found._replace(query=route.rows[found.query]))
    return Detected.joined(parts)
