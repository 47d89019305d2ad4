"""Plain computations that the fast code is held to, and makers of random input."""

import torch
from hypothesis import strategies as st

from cite.model import Queries
from cite.phrases import Phrases
from cite.regions import Regions
from cite.training.config import compose
from cite.training.experiment import experiment_from


def experiment(*overrides):
    return experiment_from(compose("train", overrides))


def losses(network, batch):
    """Each term of the loss of the paper's network or the ranker."""
    criterion = getattr(network, "networks", [network])[0].settings.criterion(network.assigner)
    return criterion(network.forward_training(batch), batch)


@st.composite
def boxes(draw, side=24):
    x0, y0 = draw(st.integers(0, side - 1)), draw(st.integers(0, side - 1))
    return x0, y0, draw(st.integers(x0 + 1, side)), draw(st.integers(y0 + 1, side))


def plain_iou(first, second):
    """By counting pixels."""
    a, b = (
        {(x, y) for x in range(int(x0), int(x1)) for y in range(int(y0), int(y1))}
        for x0, y0, x1, y1 in (first, second)
    )
    return len(a & b) / len(a | b)


def make_queries(
    proposals, targets, photo_of, phrase_of=None, region_size=6, key_size=0, size=(24, 24)
):
    """`proposals` is a list of boxes for each photo, `targets` one for each query."""
    phrase_of = phrase_of or list(range(len(targets)))
    padded = torch.zeros(len(targets), max(1, *map(len, targets)), 4)
    for row, found in zip(padded, targets, strict=True):
        row[: len(found)] = torch.tensor(found).view(-1, 4)
    texts = [f"thing{number}" for number in range(max(phrase_of) + 1)]
    return Queries(
        photos=[
            Regions(torch.tensor(b).float(), torch.randn(len(b), region_size).half(), size)
            for b in proposals
        ],
        origins=[""] * len(proposals),
        phrases=Phrases.of(*(torch.randn(len(texts), size).half() for size in (5, key_size))),
        texts=texts,
        photo_of=torch.tensor(photo_of),
        phrase_of=torch.tensor(phrase_of),
        mentions=[texts[phrase] for phrase in phrase_of],
        captions=[""] * len(targets),
        targets=padded,
        parts=padded,
        ignored=torch.zeros_like(padded),
    )
