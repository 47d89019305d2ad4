"""Keep the best weights on val, and run the paper's two stages within one `fit`."""

import logging
import math
from dataclasses import dataclass, field, fields
from typing import Any

from lightning import Callback, Trainer

from cite import ranks
from cite.errors import CiteError
from cite.storage import Tensors

log = logging.getLogger(__name__)

DIVERGED = 10  # times the loss at the start
WORTH_KEEPING = 0.2  # a lower val figure can halve by chance


def _diverged(how: str) -> CiteError:
    return CiteError(f"Training diverged: {how}. Lower optim.lr, and choose a new run_dir.")


@dataclass(eq=False)
class Schedule(Callback):
    best_weights: Tensors = field(default_factory=dict)
    best_accuracy: float = -math.inf
    best_epoch: int = 0  # 0 is the model before training
    last_gain: float = -math.inf  # the accuracy that the patience is counted from
    waited: int = 0
    epochs: int = 0
    validated: bool = False
    ended: bool = False
    resumed_from: int | None = None
    first_loss: float = math.inf  # before any step
    last_accuracy: float = math.inf

    def state_dict(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.resumed_from = self.epochs
        log.info(f"Continuing after epoch {self.epochs}")

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop = self.ended

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self.epochs += 1
        self.validated = False

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        if self.epochs == 1 and math.isinf(self.first_loss):
            loss = float(outputs["loss"]) * trainer.accumulate_grad_batches  # Lightning divided it
            self.first_loss = max(ranks.gather(loss))

    def refuse_a_collapse(self) -> None:
        """After training. Or the model that it started with would pass for the result."""
        start, end = self.best_accuracy, self.last_accuracy
        if self.best_epoch == 0 and start >= WORTH_KEEPING and end < start / 2:
            raise _diverged(f"val fell from {start:.1%} to {end:.1%}, and no epoch gained")

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        accuracies = [
            float(v) for name, v in trainer.callback_metrics.items() if name.startswith("val/")
        ]
        accuracy = sum(accuracies) / len(accuracies)
        self.validated, self.last_accuracy = True, accuracy
        if accuracy > self.best_accuracy:
            self.best_accuracy, self.best_epoch = accuracy, self.epochs
            weights = module.candidate.state_dict()
            self.best_weights = {
                name: value.to("cpu", copy=True) for name, value in weights.items()
            }
        if accuracy - self.last_gain >= max(module.optimisation.min_gain, 1e-9):
            self.last_gain, self.waited = accuracy, 0
        else:
            self.waited += 1

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        metrics = trainer.callback_metrics
        loss = float(metrics.get("train/loss", 0))
        if not loss < DIVERGED * max(self.first_loss, 1):
            raise _diverged(f"the loss became {loss:.3g} in epoch {self.epochs}")
        shown = [
            f"{name} {v:.2%}"
            for name, v in metrics.items()
            if self.validated and name.startswith("val/")
        ]
        log.info(", ".join([f"Epoch {self.epochs} ({module.stage}): loss {loss:.4f}", *shown]))
        patience = module.optimisation.patience_for(trainer.num_training_batches)
        if module.optimisation.schedule != "paper" or self.waited < patience:
            return
        if module.stage == "sgd":
            self.ended = trainer.should_stop = True
            return
        module.restore(self.best_weights)
        module.stage, self.waited = "sgd", 0
        trainer.strategy.setup_optimizers(trainer)
