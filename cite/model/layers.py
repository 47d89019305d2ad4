"""The layers that the networks are made of."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    """Fully connected, batch norm, ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, rows: Tensor) -> Tensor:
        norm = self.norm
        # One row has no variance, so it is normalised as in evaluation.
        learning = self.training and len(rows) > 1
        statistics = norm.running_mean, norm.running_var
        return F.batch_norm(
            self.linear(rows), *statistics, norm.weight, norm.bias, learning, norm.momentum or 0
        ).relu_()

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of one linear layer that includes the norm, for evaluation."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.linear.weight * gain[:, None], norm.bias - norm.running_mean * gain


@torch.no_grad()
def settle_statistics(network: nn.Module, run: Callable[[Any], Any], batches: Iterable) -> None:
    """Give batch norm the statistics of the present weights, without dropout.

    The running ones trail by dozens of steps, which on small data is most of the training.
    """
    usual = {block: block.norm.momentum for block in network.modules() if isinstance(block, Block)}
    was_training = network.training
    network.eval()
    for count, batch in enumerate(batches, start=1):
        for block in usual:
            block.training, block.norm.momentum = True, 1 / count
        run(batch)
    for block, momentum in usual.items():
        block.norm.momentum = momentum
    network.train(was_training)


class ConceptEmbeddings(nn.Module):
    """K parallel embeddings of M values, summed by a phrase's concept weights."""

    def __init__(self, inputs: int, concepts: int, width: int) -> None:
        super().__init__()
        self.concepts = concepts
        # Batch norm works per output, so K layers side by side are one wide layer.
        self.embed = Block(inputs, concepts * width)

    def each(self, rows: Tensor) -> Tensor:
        """(N, H) -> (N, K, M)."""
        return self.embed(rows).unflatten(1, (self.concepts, -1))

    def forward(self, rows: Tensor, weights: Tensor) -> Tensor:
        """(N, H), (N, K) -> (N, M)."""
        return fuse(self.each(rows), weights)


def fuse(embeddings: Tensor, weights: Tensor) -> Tensor:
    """(..., K, M), (..., K) -> (..., M)."""
    return (embeddings * weights[..., None].to(embeddings.dtype)).sum(-2)


class BoxAttention(nn.Module):
    """A transformer layer among a phrase's candidates, biased by how their boxes overlap."""

    HEADS = 4

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.bias = nn.Parameter(4 * torch.eye(3, self.HEADS))  # a head a relation, and one free
        self.merge = nn.Linear(hidden, hidden)
        self.mix = nn.Sequential(nn.LayerNorm(hidden), mlp(hidden, 2 * hidden, hidden))

    def forward(self, tokens: Tensor, relations: Tensor) -> Tensor:
        """(Q, C, H), (Q, C, C, 3) -> (Q, C, H)."""
        query, key, value = (
            self.project(tokens).unflatten(2, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        bias = (relations @ self.bias).permute(0, 3, 1, 2)
        seen = F.scaled_dot_product_attention(query, key, value, bias)
        tokens = tokens + self.merge(seen.transpose(1, 2).flatten(2))
        return tokens + self.mix(tokens)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def silent(inputs: int, outputs: int) -> nn.Linear:
    """A layer that gives zeros until it is trained."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
