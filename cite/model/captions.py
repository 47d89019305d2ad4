"""Joint prediction: a caption's phrases adjust each other's scores."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cite.boxes import area
from cite.model.layers import mlp, silent
from cite.model.records import Queries
from cite.model.shortlist import overlaps, sides
from cite.words import locate_phrases, split_words

NEIGHBOURS = 3  # words on each side of a phrase
WORD_SIZE = 24
WORD_GAIN = 5.0  # a word is in few batches, so its embedding takes larger steps
PLACES = 5  # a phrase's place in its caption, and the distance between two, are capped at this
REACH = 8  # phrases further apart than this do not hear of each other
ROUNDS = 2
PAIR_CUES = 14


class Mentions(NamedTuple):
    """The queries whose phrase was found in their caption."""

    queries: list[int]
    before: list[list[str]]  # nearest word first
    after: list[list[str]]
    rest: list[list[str]]
    place: list[int]  # among the caption's phrases
    start: list[int]  # in words
    links: list[tuple[int, int]]  # pairs of mentions in one caption


def find_mentions(queries: Queries) -> Mentions:
    sentences = defaultdict(list)
    for query, key in enumerate(zip(queries.photo_of.tolist(), queries.captions, strict=True)):
        if key[1]:
            sentences[key].append(query)
    found = Mentions([], [], [], [], [], [], [])
    for (_, caption), members in sentences.items():
        words = split_words(caption)
        phrases = [split_words(queries.mentions[query]) for query in members]
        spans = zip(locate_phrases(phrases, words), phrases, members, strict=True)
        located = sorted(
            (start, len(phrase), query) for start, phrase, query in spans if start is not None
        )
        rows = range(len(found.queries), len(found.queries) + len(located))
        for place, (start, length, query) in enumerate(located):
            found.queries.append(query)
            found.before.append([*reversed(words[:start]), "<start>"])
            found.after.append([*words[start + length :], "<end>"])
            found.rest.append(words[:start] + words[start + length :])
            found.place.append(place)
            found.start.append(start)
        found.links.extend((a, b) for a in rows for b in rows if 0 < abs(a - b) <= REACH)
    return found


def pair_cues(own: Tensor, other: Tensor) -> Tensor:
    """How one phrase's boxes lie to another's: (E, J, 4) twice -> (E, J, J, PAIR_CUES)."""
    first, second = own[:, :, None], other[:, None]
    shared = overlaps(own, other)
    shift = ((first - second) / sides(first).maximum(sides(second))).tanh()
    centres = (first[..., :2] + first[..., 2:] - second[..., :2] - second[..., 2:]) / 2
    gaps = (
        first[..., :2].maximum(second[..., :2]) - first[..., 2:].minimum(second[..., 2:])
    ).clamp_min(0)
    sizes = ((area(first) + 1e-4) / (area(second) + 1e-4)).log()[..., None] / 4
    cues = [shared, shared.square()[..., 1:], shift, 2 * centres.abs(), (8 * gaps).tanh(), sizes]
    return 2 * torch.cat(cues, dim=3)


class HashedWords(nn.Module):
    """Word embeddings without a vocabulary, so that any word of any data set has one."""

    def __init__(self, buckets: int, size: int) -> None:
        super().__init__()
        self.table = nn.Embedding(buckets, size, padding_idx=0)
        nn.init.zeros_(self.table.weight)

    def forward(self, rows: Sequence[Sequence[str]], length: int) -> Tensor:
        """The first `length` words of each row -> (rows, length, size)."""
        buckets = self.table.num_embeddings - 1
        ids = [[zlib.crc32(word.encode()) % buckets + 1 for word in row[:length]] for row in rows]
        padded = torch.tensor([row + [0] * (length - len(row)) for row in ids])
        return WORD_GAIN * self.table(padded.to(self.table.weight.device))


class JointScorer(nn.Module):
    """Each candidate hears where the caption's other phrases probably are.

    So "a man" can prefer the box that holds "a red shirt", and avoid that of "another man".
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.words = HashedWords(4096, WORD_SIZE)
        self.place = nn.Embedding(PLACES, hidden)
        self.distance = nn.Embedding(2 * PLACES + 1, hidden)
        self.context = mlp((2 * NEIGHBOURS + 1) * WORD_SIZE + 1, hidden, hidden)
        self.link = mlp(2 * hidden, hidden, 2 * hidden)
        self.layout = nn.Linear(PAIR_CUES + 1, hidden)
        self.own = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 2 * hidden))
        self.combine = nn.Linear(hidden, hidden)
        self.score = silent(hidden, 1)
        for table in (self.place, self.distance):
            nn.init.normal_(table.weight, std=0.3)

    def forward(
        self, mentions: Mentions, phrases: Tensor, tokens: Tensor, boxes: Tensor, logits: Tensor
    ) -> Tensor:
        """Each mention's phrase (N, H) and best candidates (N, J, ...) -> changes to the logits."""
        device = logits.device
        words = [
            self.words(mentions.before, NEIGHBOURS).flatten(1),
            self.words(mentions.after, NEIGHBOURS).flatten(1),
            self.words(mentions.rest, 32).mean(1),
            torch.tensor(mentions.start, device=device)[:, None].log1p(),
        ]
        place = torch.tensor(mentions.place, device=device)
        context = self.context(torch.cat(words, dim=1)) + self.place(place.clamp_max(PLACES - 1))
        plain, gated = self.own(tokens).chunk(2, dim=2)
        unary = plain + gated * context[:, None]

        hearer, speaker = (
            torch.tensor(mentions.links, dtype=torch.long, device=device).view(-1, 2).T
        )
        distance = self.distance((speaker - hearer).clamp(-PLACES, PLACES) + PLACES)
        meaning = phrases + context
        gain, shift = self.link(torch.cat([meaning[hearer] + distance, meaning[speaker]], dim=1))[
            :, None
        ].chunk(2, dim=2)
        cues = pair_cues(boxes[hearer], boxes[speaker])

        changes = torch.zeros_like(logits)
        for _ in range(ROUNDS):
            belief = (logits + changes).softmax(1)[speaker]
            certainty = belief.amax(1)[:, None, None].expand(-1, boxes.shape[1], 1)
            expected = torch.cat([torch.einsum("eabc,eb->eac", cues, belief), certainty], dim=2)
            messages = (self.layout(expected) * (1 + gain) + shift).relu()
            heard = torch.zeros_like(unary).index_add(0, hearer, messages.to(unary.dtype))
            changes = self.score((unary + self.combine(heard)).relu())[..., 0].float()
        return changes
