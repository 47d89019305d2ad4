"""The paper's baseline that shares nothing: a Similarity Network for each group of phrases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from cite.errors import CiteError
from cite.model.assignments import Assigner
from cite.model.base import Network
from cite.model.records import Outputs, PairLogits, Pairs, Queries


class SeparateNetworks(Network):
    """A phrase of several groups trains each of their networks, and gets their mean score."""

    def __init__(self, networks: Sequence[Network], assigner: Assigner) -> None:
        super().__init__()
        if any(True for _ in assigner.parameters()):
            raise CiteError("model.layout=separate needs fixed groups: assign=coarse or kmeans.")
        self.networks: Any = nn.ModuleList(networks)
        self.assigner = assigner

    def forward_training(self, batch: Pairs) -> list[PairLogits]:
        members = self.assigner(batch.phrases.vectors(), batch.texts).weights.T > 0
        return [
            outputs._replace(pairs=chosen[batch.pair_phrase])
            for network, chosen in zip(self.networks, members, strict=True)
            if chosen.any()
            for outputs in network.forward_training(batch.of_phrases(chosen))
        ]

    def forward(self, queries: Queries) -> Outputs:
        weights = self.assigner(queries.phrases.vectors(), queries.texts).weights[queries.phrase_of]
        shares = weights / weights.sum(1, keepdim=True)
        boxes, counts = queries.proposals()
        logits = boxes.new_zeros(boxes.shape[:2])
        for network, share in zip(self.networks, shares.T, strict=True):
            if len(rows := share.nonzero()[:, 0]):
                own = network.score_all(queries.select(rows))
                logits[rows, : own.shape[1]] += share[rows, None] * own
        padding = torch.arange(boxes.shape[1], device=boxes.device) >= counts[:, None]
        return Outputs.independent(boxes, logits.masked_fill(padding, -torch.inf))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [group for network in self.networks for group in network.parameter_groups()]
