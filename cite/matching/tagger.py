"""The default decomposer: a linear tagger finds the noun phrases, and rules link them."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from zlib import crc32

import torch
from torch import Tensor

from cite.matching.parts import Entity, Parts, Relation
from cite.storage import read_tensors
from cite.words import normalise

WEIGHTS = Path(__file__).with_name("tagger.safetensors")  # from benchmarks/tagger.py
BUCKETS = 1 << 16
OUTSIDE, FIRST, INSIDE = range(3)
TOKEN = re.compile(r"'s\b|\w+(?:-\w+)*|[^\w\s]")

DETERMINERS = frozenset("a an the his her their its this that these those some another".split())  # noqa: SIM905
FILLERS = frozenset("is are was were be being who which that and also all both".split())  # noqa: SIM905
NEW_CLAUSE = frozenset({"while", "whilst", "as", "but", "when", "where", ";", "."})
PREPOSITIONS = frozenset(
    """about above across against along among around at atop behind below beneath beside between
    by down for from in inside into near next of off on onto outside over through to toward
    towards under underneath up with within without 's""".split()  # noqa: SIM905
)


def token_features(tokens: Sequence[str]) -> list[list[int]]:
    """Each token's hashed cues: its neighbours, and endings, which say much about a new word."""
    padded = ["<", "<", *tokens, ">", ">"]
    rows = []
    for at in range(len(tokens)):
        far_left, left, word, right, far_right = padded[at : at + 5]
        cues = (
            *(far_left, left, word, right, far_right),
            *(f"{far_left} {left}", f"{left} {word}", f"{word} {right}", f"{right} {far_right}"),
            *(word[-1], word[-2:], word[-3:], left[-3:], right[-3:], "-" in word),
            *(f"{left} {word[-2:]}", f"{word[-2:]} {right}", f"{left[-1]} {word}"),
            *(f"{word} {right[-2:]}", f"{far_left} {word[-2:]}", f"{left} {right}"),
        )
        rows.append([crc32(f"{kind} {cue}".encode()) % BUCKETS for kind, cue in enumerate(cues)])
    return rows


class Tagger:
    @cached_property
    def weights(self) -> Tensor:
        return read_tensors(WEIGHTS)["weights"].float()

    def spans(self, tokens: Sequence[str]) -> list[range]:
        """The tokens of each noun phrase."""
        if not tokens:
            return []
        tags = self.weights[torch.tensor(token_features(tokens))].sum(1).argmax(1).tolist()
        spans: list[range] = []
        for at, tag in enumerate(tags):
            if tag == INSIDE and spans and spans[-1].stop == at:
                spans[-1] = range(spans[-1].start, at + 1)
            elif tag != OUTSIDE:
                spans.append(range(at, at + 1))
        return [span for span in spans if any(_is_content(tokens[at]) for at in span)]

    def decompose(self, caption: str) -> Parts:
        text = normalise(caption)
        found = list(TOKEN.finditer(text))
        tokens = [token[0] for token in found]
        spans = self.spans(tokens)
        entities = []
        for span in spans:
            *attributes, name = (tokens[at] for at in span if _is_content(tokens[at]))
            phrase = text[found[span[0]].start() : found[span[-1]].end()]
            described = (word for word in attributes if word not in FILLERS | PREPOSITIONS)
            entities.append(Entity(phrase, name, tuple(described)))
        return Parts(tuple(entities), tuple(link(tokens, spans)))


def link(tokens: Sequence[str], spans: Sequence[range]) -> list[Relation]:
    """The words after a phrase tie it to the next one; a verb ties its clause's subject instead."""
    relations, subject = [], 0
    for place, span in enumerate(spans):
        is_last = place + 1 == len(spans)
        between = tokens[span.stop : None if is_last else spans[place + 1].start]
        end = next((at for at, word in enumerate(between) if word in NEW_CLAUSE), None)
        # In "runs while holding a ball", the clause after "while" has no subject of its own.
        pieces = [between] if end is None else [between[:end], between[end + 1 :]]
        for number, piece in enumerate(pieces, start=1):
            words = [word for word in piece if _is_content(word) and word not in FILLERS]
            target = place + 1 if number == len(pieces) and not is_last else None
            if words:
                attaches = words[0] in PREPOSITIONS and not {"is", "are"} & set(piece)
                relations.append(Relation(place if attaches else subject, " ".join(words), target))
            elif number == 2:
                subject = place + 1
    return relations


def _is_content(token: str) -> bool:
    return token[-1].isalnum() and token not in DETERMINERS
