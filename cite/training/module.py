"""The LightningModule for every recipe."""

import math
from copy import deepcopy
from typing import Any, Literal

import torch
from lightning import LightningModule
from torch import Tensor

from cite.boxes import area
from cite.grounding.metrics import top_hits
from cite.model import Network, Pairs, Queries
from cite.storage import Tensors
from cite.training.settings import Optimisation

SGD_RATE = 0.1  # of Adam's
WARM_UP = 0.05  # of all steps, in the cosine schedule


class GroundingModule(LightningModule):
    def __init__(self, network: Network, optimisation: Optimisation) -> None:
        super().__init__()
        self.network = network
        self.optimisation = optimisation
        self.stage: Literal["adam", "sgd"] = "adam"
        self.averaged = deepcopy(network).requires_grad_(False) if optimisation.average else None

    @property
    def candidate(self) -> Network:
        """The network that is validated, and saved if it is the best."""
        return self.averaged or self.network

    def restore(self, weights: Tensors) -> None:
        self.network.load_state_dict(weights)
        self.candidate.load_state_dict(weights)

    @torch.no_grad()
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_index: int) -> None:
        if self.averaged is None:
            return
        # The window grows with training, so that the random start is soon forgotten.
        window = min(
            self.optimisation.average * self.trainer.num_training_batches, self.global_step / 4
        )
        pairs = zip(_values(self.averaged), _values(self.network), strict=True)
        for average, current in pairs:
            average.lerp_(current, 1 / max(1, window))

    def training_step(self, batch: Pairs | Queries, batch_index: int) -> Tensor:
        loss = self.network.loss(batch)
        self.log("train/loss", loss, on_step=False, on_epoch=True, batch_size=len(batch))
        return loss

    def validation_step(self, queries: Queries, batch_index: int) -> None:
        # Absent phrases are judged by a threshold that is fitted only after training.
        boxed = max(1, int((area(queries.targets).amax(1) > 0).sum()))
        modes = {"val/accuracy": False}
        if self.network.reads_captions:
            modes["val/accuracy_with_caption"] = True
        for name, with_captions in modes.items():
            hits = top_hits(self.candidate.answer(queries, with_captions), queries.targets)
            self.log(name, hits.sum() / boxed, batch_size=boxed)

    def configure_optimizers(self) -> Any:
        groups, rate = self.network.parameter_groups(), self.optimisation.lr
        fused = not self.trainer.gradient_clip_val  # Lightning will not clip for a fused one
        if self.stage == "sgd":
            return torch.optim.SGD(groups, rate * SGD_RATE, fused=fused)
        if self.optimisation.schedule == "paper":
            return torch.optim.Adam(groups, rate, fused=fused)
        optimiser = torch.optim.AdamW(groups, rate, fused=fused)
        steps = max(1, self.trainer.estimated_stepping_batches)

        def factor(step: int) -> float:
            return (
                min(1, (step + 1) / (WARM_UP * steps)) * (1 + math.cos(math.pi * step / steps)) / 2
            )

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, factor)
        return {
            "optimizer": optimiser,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def _values(network: Network) -> list[Tensor]:
    return [
        value for value in (*network.parameters(), *network.buffers()) if value.is_floating_point()
    ]
