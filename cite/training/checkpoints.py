"""One checkpoint, replaced whole after each epoch, from which a run continues exactly."""

import pickle
import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from cite.errors import CiteError, DamagedFileError, reason
from cite.pipeline.photos import Photos
from cite.storage import digest, replacing

FORMAT_VERSION = 2
FIELDS_IN_FORMAT_1 = 4  # of a sample, in the digest of the data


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
            return _upgraded(torch.load(path, "cpu", weights_only=True))
        except (ValueError, RuntimeError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
            raise DamagedFileError(
                f"{path} is damaged ({reason(error)}). Delete it to train from the start."
            ) from error


def _upgraded(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held the moving average as a bare network, with no count of its updates."""
    weights = checkpoint["state_dict"]
    averaged = [name for name in weights if name.startswith("averaged.")]
    if averaged and "averaged.n_averaged" not in weights:
        for name in averaged:
            weights[name.replace(".", ".module.", 1)] = weights.pop(name)
        weights["averaged.n_averaged"] = torch.tensor(checkpoint["global_step"])
    return checkpoint


class EachEpoch(Checkpoint):
    """As a `Checkpoint`, it runs after the schedule has ended the epoch."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.splits: Sequence[Photos] = ()  # what is trained and validated on

    @cached_property
    def data(self) -> str:
        return data_digest(self.splits)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)  # with the optimiser

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "data": self.data}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format_version"] > FORMAT_VERSION:
            raise CiteError(f"{self.path} is from a newer release. Upgrade CITE.")
        fields = FIELDS_IN_FORMAT_1 if state["format_version"] == 1 else None
        if state["data"] != data_digest(self.splits, fields):
            raise data_changed(self.path)


def data_digest(splits: Sequence[Photos], fields: int | None = None) -> str:
    return digest([digest(s.digests.tolist(), s.samples.digest(fields)) for s in splits])


def data_changed(since: Path) -> CiteError:
    return CiteError(
        f"The photos or phrases have changed since {since} was written. "
        "Put them back to continue that run, or choose another run_dir."
    )
