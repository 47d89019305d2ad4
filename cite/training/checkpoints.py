"""One checkpoint, replaced whole after each epoch, from which a run continues exactly."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from cite.errors import CiteError, DamagedFileError, reason
from cite.storage import replacing

FORMAT_VERSION = 1


class WholeFiles(TorchCheckpointIO):
    """Lightning's own save passes through the temporary folder, which may be on another disk."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path), durable=True) as partial, partial.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # how torch reports that a write failed
                raise OSError(reason(error.__context__ or error)) from error

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("a checksum is wrong")
            return torch.load(path, "cpu", weights_only=True)
        except (ValueError, RuntimeError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
            raise DamagedFileError(
                f"{path} is damaged ({reason(error)}). Delete it to train from the start."
            ) from error


class EachEpoch(Checkpoint):
    """As a `Checkpoint`, it runs after the schedule has ended the epoch."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data = ""  # a digest of what is trained on

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)  # with the optimiser

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "data": self.data}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format_version"] > FORMAT_VERSION:
            raise CiteError(f"{self.path} is from a newer release. Upgrade CITE.")
        if state["data"] != self.data:
            raise CiteError(
                f"The photos or phrases have changed since {self.path} was written. "
                "Put them back to continue that run, or choose another run_dir."
            )
