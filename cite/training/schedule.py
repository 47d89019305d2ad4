"""Keep the best weights on val, and run the paper's two stages within one `fit`."""

import logging
import math
from dataclasses import dataclass, field, fields
from typing import Any

from lightning import Callback, Trainer

from cite.errors import CiteError
from cite.storage import Tensors

log = logging.getLogger(__name__)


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

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        accuracies = [
            float(v) for name, v in trainer.callback_metrics.items() if name.startswith("val/")
        ]
        accuracy = sum(accuracies) / len(accuracies)
        self.validated = True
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
        if not math.isfinite(loss):
            raise CiteError(f"The loss became {loss} in epoch {self.epochs}. Lower optim.lr.")
        shown = [
            f"{name} {v:.2%}"
            for name, v in metrics.items()
            if self.validated and name.startswith("val/")
        ]
        log.info(", ".join([f"Epoch {self.epochs} ({module.stage}): loss {loss:.4f}", *shown]))
        if module.optimisation.schedule != "paper" or self.waited < module.optimisation.patience:
            return
        if module.stage == "sgd":
            self.ended = trainer.should_stop = True
            return
        module.restore(self.best_weights)
        module.stage, self.waited = "sgd", 0
        trainer.strategy.setup_optimizers(trainer)
