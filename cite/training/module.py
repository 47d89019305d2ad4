"""The LightningModule for every recipe."""

import math
from collections import Counter, defaultdict, deque
from itertools import chain
from statistics import fmean
from typing import Any, Literal

import torch
from lightning import LightningModule
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from cite import ranks
from cite.boxes import area
from cite.grounding.average_precision import LOWEST_SCORE, Answered, InstanceTally, judge_instances
from cite.grounding.metrics import top_hits
from cite.model import BoxCalibration, Criterion, Network, Pairs, Queries, decode, decode_instances
from cite.model.layers import settle_statistics
from cite.storage import Tensors, digest
from cite.training.settings import Optimisation

SGD_RATE = 0.1  # of Adam's
SETTLING_BATCHES = 8
WARM_UP = 0.05  # of all steps, in the cosine schedule


class GroundingModule(LightningModule):
    def __init__(
        self,
        network: Network,
        criterion: Criterion,
        optimisation: Optimisation,
        seed: int,
        detects: bool = False,
        settles: bool = True,
    ) -> None:
        super().__init__()
        self.network = network
        self.criterion = criterion
        self.optimisation = optimisation
        self.seed = seed
        self.detects = detects  # if so, val is judged by AP
        self.recent: deque[Pairs] = deque(maxlen=SETTLING_BATCHES if settles else 0)
        self.answers: list[tuple[str, list[Answered]]] = []  # of each val photo, with its data set
        self.counts: Counter[tuple[str, str]] = Counter()  # by measure and data set
        self.stage: Literal["adam", "sgd"] = "adam"
        self.averaged: Any = None
        if optimisation.average:
            self.averaged = AveragedModel(network, multi_avg_fn=self._average, use_buffers=True)
            self.averaged.requires_grad_(False)

    @property
    def candidate(self) -> Network:
        """The network that is validated, and saved if it is the best."""
        return self.averaged.module if self.averaged else self.network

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
            self.recent.clear()
        if isinstance(batch, Pairs):
            self.recent.append(batch)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_index: int) -> None:
        if self.averaged:
            self.averaged.update_parameters(self.network)

    def _average(self, averaged: Any, current: Any, updates: Any) -> None:
        # The window grows with training, so that the random start is soon forgotten.
        longest = self.optimisation.average * self.trainer.num_training_batches
        window = max(1, min(longest, self.global_step / 4))
        get_ema_multi_avg_fn(1 - 1 / window)(averaged, current, updates)

    def on_train_epoch_end(self) -> None:
        self._agree_on_statistics()  # for the checkpoint, if no validation has run

    def on_validation_start(self) -> None:
        if self.recent:
            with self.trainer.precision_plugin.forward_context():
                settle_statistics(self.candidate, self.candidate.forward_training, self.recent)
        self._agree_on_statistics()

    def _agree_on_statistics(self) -> None:
        """Each rank has gathered its own batch-norm statistics; all take their mean."""
        for name, buffer in self.named_buffers():
            if ranks.count() > 1 and name.endswith(("running_mean", "running_var")):
                buffer.copy_(self.trainer.strategy.reduce(buffer.clone()))

    def training_step(self, batch: Pairs | Queries, batch_index: int) -> Tensor:
        losses = self.criterion(self.network.forward_training(batch), batch)
        loss = torch.stack([term.float() for term in losses.values()]).sum()
        logged = {"train/loss": loss} | {f"train/loss_{name}": v for name, v in losses.items()}
        self.log_dict(logged, on_step=False, on_epoch=True, batch_size=len(batch), sync_dist=True)
        if ranks.count() > 1:  # DDP waits for every gradient, and a batch may skip whole layers
            trained = (weight for weight in self.network.parameters() if weight.requires_grad)
            loss = loss + 0 * sum(weight.view(-1)[0] for weight in trained)
        return loss

    def validation_step(self, queries: Queries | None, batch_index: int) -> None:
        if queries is None:
            return
        if self.detects:
            found = decode_instances(
                self.candidate.instances(queries), BoxCalibration(), LOWEST_SCORE
            )
            found = found._replace(confident=torch.zeros_like(found.confident))
            for origin, answers in zip(
                queries.origins, judge_instances(queries, found), strict=True
            ):
                self.answers.append((origin, answers))
            return
        outputs, voting = self.candidate(queries), self.candidate.votes()
        counted = {
            # Absent phrases are judged by a threshold that is fitted only after training.
            "phrases": area(queries.targets).amax(1) > 0,
            "accuracy": top_hits(decode(outputs, voting), queries.targets),
        }
        if self.network.reads_captions:
            captioned = decode(outputs.with_captions(), voting)
            counted["accuracy_with_caption"] = top_hits(captioned, queries.targets)
        origins = [queries.origins[photo] for photo in queries.photo_of.tolist()]
        for measure, values in counted.items():
            for origin, value in zip(origins, values.tolist(), strict=True):
                self.counts[measure, origin] += value

    def on_validation_epoch_end(self) -> None:
        """In a mixture, each data set counts the same, however small it is."""
        totals: Counter[tuple[str, str]] = Counter()
        for counts in ranks.gather(self.counts):
            totals.update(counts)
        self.counts = Counter()
        shares = defaultdict(list)

        def record(measure: str, origin: str, share: float) -> None:
            shares[f"val/{measure}"].append(share)
            if origin:
                shares[f"val_{origin}/{measure}"].append(share)

        for (measure, origin), hits in totals.items():
            if measure != "phrases":
                record(measure, origin, hits / max(1, totals["phrases", origin]))
        tallies: dict[str, InstanceTally] = defaultdict(InstanceTally)
        for origin, answers in chain(*ranks.gather(self.answers)):
            tallies[origin].photos.append(answers)
        self.answers = []
        for origin, tally in tallies.items():
            record("ap", origin, tally.average_precision()["ap"] or 0.0)
        for name, found in shares.items():
            self.log(name, fmean(found), sync_dist=True, reduce_fx="max")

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
