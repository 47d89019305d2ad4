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
from cite.pipeline.photos import Photos
from cite.storage import digest, replacing
from cite.training.settings import Experiment

FORMAT_VERSION = 3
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


class TrainingData:
    """What is trained and validated on."""

    def __init__(self, train: Photos, val: Photos) -> None:
        self.splits = train, val
        self.digest = self.digest_of(None)

    def digest_of(self, fields: int | None) -> str:
        return digest([digest(s.digests.tolist(), s.samples.digest(fields)) for s in self.splits])


class EachEpoch(Checkpoint):
    """As a `Checkpoint`, it runs after the schedule has ended the epoch."""

    data: TrainingData  # set before training

    def __init__(self, path: Path, experiment: Experiment) -> None:
        self.path = path
        self.begun = {
            "precisions": experiment.chosen_precisions(),
            "by_earlier_release": experiment.by_earlier_release,
        }

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)  # with the optimiser

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "data": self.data.digest, "begun": self.begun}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_first = state["format_version"] == 1
        now = self.data.digest_of(FIELDS_IN_FORMAT_1) if is_first else self.data.digest
        if state["data"] != now:
            raise data_changed(self.path)


def go_on_as_begun(experiment: Experiment, path: Path) -> None:
    """A continued run keeps its features and arithmetic, also on other hardware."""
    if not path.exists():
        return
    state = WholeFiles().load_checkpoint(path)["callbacks"][EachEpoch.__name__]
    if state["format_version"] > FORMAT_VERSION:
        raise CiteError(f"{path} is from a newer release. Upgrade CITE.")
    parts, begun = experiment.source.parts, state.get("begun", {})
    experiment.by_earlier_release = begun.get("by_earlier_release", True)
    changed = begun.get("precisions", {}).items() - experiment.chosen_precisions().items()
    for group, precision in changed:
        if group == "network":
            experiment.precision = precision
            continue
        parts[group].change("precision", precision)
        if parts[group].chosen_precision() != precision:
            raise CiteError(
                f"The run in {path.parent} began with {group}.precision={precision}, which this "
                "hardware lacks. Continue it on a machine like the first, or start a new run."
            )
    for part in parts.values() if experiment.by_earlier_release else ():
        part.as_earlier()


def data_changed(since: Path) -> CiteError:
    return CiteError(
        f"The photos or phrases have changed since {since} was written. "
        "Put them back to continue that run, or choose another run_dir."
    )
