"""The LightningModule for every recipe."""

import math
from collections import Counter
from copy import deepcopy
from typing import Any, Literal

import torch
from lightning import LightningModule
from torch import Tensor

from cite import ranks
from cite.boxes import area
from cite.grounding.metrics import top_hits
from cite.model import Network, Pairs, Queries
from cite.storage import Tensors, digest
from cite.training.settings import Optimisation

SGD_RATE = 0.1  # of Adam's
WARM_UP = 0.05  # of all steps, in the cosine schedule


class GroundingModule(LightningModule):
    def __init__(self, network: Network, optimisation: Optimisation, seed: int) -> None:
        super().__init__()
        self.network = network
        self.optimisation = optimisation
        self.seed = seed
        self.counts: Counter[str] = Counter()
        self.stage: Literal["adam", "sgd"] = "adam"
        self.averaged = deepcopy(network).requires_grad_(False) if optimisation.average else None

    @property
    def candidate(self) -> Network:
        """The network that is validated, and saved if it is the best."""
        return self.averaged or self.network

    def restore(self, weights: Tensors) -> None:
        self.network.load_state_dict(weights)
        self.candidate.load_state_dict(weights)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["stage"] = self.stage

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.stage = checkpoint["stage"]  # before the optimiser is made

    def on_train_batch_start(self, batch: Any, batch_index: int) -> None:
        if batch_index == 0:  # so that a continued run draws the same dropout
            torch.manual_seed(int(digest(self.seed, self.current_epoch, ranks.own())[:15], 16))

    @torch.no_grad()
    def on_train_batch_end(self, outputs: Any, batch: Any, batch_index: int) -> None:
        if self.averaged is None:
            return
        # The window grows with training, so that the random start is soon forgotten.
        window = min(
            self.optimisation.average * self.trainer.num_training_batches, self.global_step / 4
        )
        torch._foreach_lerp_(_values(self.averaged), _values(self.network), 1 / max(1, window))

    def on_train_epoch_end(self) -> None:
        self._agree_on_statistics()  # for the checkpoint, if no validation has run

    def on_validation_start(self) -> None:
        self._agree_on_statistics()

    def _agree_on_statistics(self) -> None:
        """Each rank has gathered its own batch-norm statistics; all take their mean."""
        for name, buffer in self.named_buffers():
            if ranks.count() > 1 and name.endswith(("running_mean", "running_var")):
                buffer.copy_(self.trainer.strategy.reduce(buffer.clone()))

    def training_step(self, batch: Pairs | Queries, batch_index: int) -> Tensor:
        loss = self.network.loss(batch)
        self.log(
            "train/loss", loss, on_step=False, on_epoch=True, batch_size=len(batch), sync_dist=True
        )
        if ranks.count() > 1:  # DDP waits for every gradient, and a batch may skip whole layers
            trained = (weight for weight in self.network.parameters() if weight.requires_grad)
            loss = loss + 0 * sum(weight.view(-1)[0] for weight in trained)
        return loss

    def validation_step(self, queries: Queries | None, batch_index: int) -> None:
        if queries is None:
            return
        # Absent phrases are judged by a threshold that is fitted only after training.
        self.counts["phrases"] += int((area(queries.targets).amax(1) > 0).sum())
        modes = {"val/accuracy": False}
        if self.network.reads_captions:
            modes["val/accuracy_with_caption"] = True
        for name, with_captions in modes.items():
            hits = top_hits(self.candidate.answer(queries, with_captions), queries.targets)
            self.counts[name] += int(hits.sum())

    def on_validation_epoch_end(self) -> None:
        totals: Counter[str] = Counter()
        for counts in ranks.gather(self.counts):
            totals.update(counts)
        phrases, self.counts = max(1, totals.pop("phrases", 0)), Counter()
        for name, hits in totals.items():
            self.log(name, hits / phrases, sync_dist=True, reduce_fx="max")

    def configure_optimizers(self) -> Any:
        groups, rate = self.network.parameter_groups(), self.optimisation.lr
        fused = not self.trainer.gradient_clip_val  # Lightning will not clip for a fused one
        if self.stage == "sgd":
            slower = [group | {"lr": SGD_RATE * group.get("lr", rate)} for group in groups]
            return torch.optim.SGD(slower, fused=fused)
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
