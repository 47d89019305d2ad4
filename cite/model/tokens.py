"""Phrases as one row of tokens, and the layers that give each token its context."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cite.model.layers import silent
from cite.reading import GAP, GAPS, LAST_ORDER, NAME, REACH, ROLE_COUNT, read

LAYERS = 2
# What the subject's log odds start from: a whole name before a word, and the first before others.
WORD_COST, ORDER_COST, LARGEST_CHANGE = 4, 2.5, 16


class Tokens(NamedTuple):
    """Of N (photo, phrase) pairs. Gaps part the phrases, so that none hears another."""

    roles: Tensor  # (T,)
    orders: Tensor  # (T,)
    signs: Tensor  # (T,): -1 where the phrase denies it
    colours: Tensor  # (T,) into COLOURS, or -1
    owners: Tensor  # (T,) into the pairs
    shown: Tensor  # (S,) into the tokens: those that the detector looks for
    searches: Tensor  # (S,) into the next two, which hold each photo's prompts once
    search_photos: Tensor
    search_prompts: Tensor

    @classmethod
    def of(
        cls, texts: Sequence[str], photo_of: Tensor, rows: Mapping[tuple[str, bool], int]
    ) -> Tokens:
        """`rows` numbers the prompts."""
        columns: list[tuple[int, ...]] = []
        shown, searches = [], []
        found: dict[tuple[int, int], int] = {}
        for owner, (text, photo) in enumerate(zip(texts, photo_of.tolist(), strict=True)):
            for token in (*read(text), *GAPS):
                if token.text:
                    shown.append(len(columns))
                    searches.append(found.setdefault((photo, rows[token.prompt]), len(found)))
                columns.append((*token.numbers, owner))
        tensor = photo_of.new_tensor
        return cls(*tensor(columns).T, tensor(shown), tensor(searches), *tensor(list(found)).T)  # type: ignore[call-arg]

    @property
    def askers(self) -> Tensor:
        """(S,): each shown token's pair."""
        return self.owners[self.shown]


def role_marks(texts: Sequence[str]) -> Tensor:
    """(N, ROLE_COUNT): 1 for each role that a phrase has."""
    roles = [{token.role for token in read(text)} for text in texts]
    marks = torch.zeros(len(texts), ROLE_COUNT)
    rows = [row for row, own in enumerate(roles) for _ in own]
    marks[rows, [role for own in roles for role in own]] = 1
    return marks


def summed(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    """(T, ...) -> (count, ...)."""
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, owners, rows)


class Sentences(NamedTuple):
    states: Tensor  # (T, width); zero in the gaps
    subject: Tensor  # (S,): a pair's weights sum to one
    gist: Tensor  # (N, width)


class SentenceEncoder(nn.Module):
    """Convolutions, since they take a phrase of any length, and many without padding."""

    def __init__(self, inputs: int, width: int, dropout: float) -> None:
        super().__init__()
        self.role = nn.Embedding(ROLE_COUNT, width)
        self.order = nn.Embedding(LAST_ORDER + 1, width)
        nn.init.normal_(self.order.weight, std=0.3)
        self.meaning = nn.Linear(inputs, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(LAYERS + 1))
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(width, width, 2 * REACH + 1, padding=REACH),
                nn.ReLU(),
                nn.Dropout(dropout),
                nn.Conv1d(width, width, 1),
            )
            for _ in range(LAYERS)
        )
        self.importance = silent(width, 2)

    def forward(self, tokens: Tokens, meanings: Tensor, count: int) -> Sentences:
        """`meanings` (S, inputs) is of the shown tokens."""
        states = self.role(tokens.roles) + self.order(tokens.orders)
        states = states.index_add(0, tokens.shown, self.meaning(meanings).float())
        real = (tokens.roles != GAP)[:, None]
        for norm, layer in zip(self.norms, self.layers, strict=False):
            states = states + layer((norm(states) * real).T[None])[0].T
        states = self.norms[-1](states) * real

        as_subject, in_gist = self.importance(states).float().unbind(1)
        change = LARGEST_CHANGE * F.tanh(2 * as_subject / LARGEST_CHANGE)
        odds = (change - WORD_COST * (tokens.roles != NAME) - ORDER_COST * tokens.orders).exp()
        odds = odds[tokens.shown]
        weights = in_gist.sigmoid()[:, None] * real
        gist = summed(states * weights, tokens.owners, count)
        gist = gist * (summed(weights, tokens.owners, count) + 0.1).rsqrt()
        return Sentences(states, odds / summed(odds, tokens.askers, count)[tokens.askers], gist)
