"""The record of some phrases that feature sources produce and networks consume."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass
class Phrases:
    """N phrases. What a source does not supply has a size of zero."""

    embeddings: Tensor  # (N, E)
    keys: Tensor  # (N, D): from a source that scores regions; times their features, its logits
    words: Tensor  # (N, W, E): each word's embedding in order, and then zeros

    @classmethod
    def of(
        cls, embeddings: Tensor, keys: Tensor | None = None, words: Tensor | None = None
    ) -> Phrases:
        return cls(
            embeddings,
            embeddings[:, :0] if keys is None else keys,
            embeddings[:, None][:, :0] if words is None else words,
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Phrases]) -> Phrases:
        longest = max(part.words.shape[1] for part in parts)
        return cls(
            torch.cat([part.embeddings for part in parts]),
            torch.cat([part.keys for part in parts]),
            torch.cat([F.pad(p.words, (0, 0, 0, longest - p.words.shape[1])) for p in parts]),
        )

    def __len__(self) -> int:
        return len(self.embeddings)

    def __getitem__(self, rows: Tensor | list[int]) -> Phrases:
        return self.map(lambda values: values[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> Phrases:
        return Phrases(change(self.embeddings), change(self.keys), change(self.words))

    def to(self, device: torch.device) -> Phrases:
        return self.map(lambda values: values.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> Phrases:
        return self.map(Tensor.pin_memory)

    def vectors(self) -> Tensor:
        """(N, D + E) float32: all that is known of each whole phrase."""
        return torch.cat([self.keys.float(), self.embeddings.float()], dim=1)
