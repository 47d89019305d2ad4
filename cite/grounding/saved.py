"""A trained model, and the folder that holds it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from cite.errors import CiteError, DamagedFileError, reason
from cite.features import FEATURES, FeatureSource
from cite.features.base import Encoder
from cite.model import (
    ASSIGNMENTS,
    NETWORKS,
    Answers,
    Architecture,
    Calibration,
    Network,
    Outputs,
    Queries,
    Sizes,
    decode,
)
from cite.pipeline.cache import Storage
from cite.registry import Settings, parse
from cite.runtime import EncoderPrecision, Precision, Runtime, autocast
from cite.storage import (
    Tensors,
    link_or_copy,
    read_tensors,
    replacing,
    tensors_digest,
    write_json,
    write_tensors,
)

FORMAT_VERSION = 2
CONFIG, WEIGHTS, TEXT_STATE = "config.json", "weights.safetensors", "text.safetensors"


class _Precision(Settings):
    precision: EncoderPrecision


class ModelConfig(Settings):
    """The contents of config.json."""

    format_version: int = FORMAT_VERSION
    network: dict[str, Any]
    assignment: dict[str, Any]
    features: dict[str, Any] = Field(default_factory=dict)  # filled in when the model is saved
    sizes: Sizes
    text_state: str = ""  # the digest of text.safetensors, if the phrase encoder has a state
    storage: Storage = "float16"
    precision: Precision = "auto"
    calibration: Calibration = Calibration()
    training: dict[str, Any] = Field(default_factory=dict)  # where the model came from

    def architecture(self) -> Architecture:
        return NETWORKS.build(self.network)

    def build_network(self) -> Network:
        return self.architecture().build(self.sizes, ASSIGNMENTS.build(self.assignment))


@dataclass
class Model:
    config: ModelConfig
    network: Network
    source: FeatureSource
    text_file: Path | None
    device: torch.device

    @torch.inference_mode()
    def outputs(self, queries: Queries) -> Outputs:
        with autocast(self.config.precision, self.device):
            return self.network(queries.to(self.device))

    @torch.inference_mode()
    def decode(self, outputs: Outputs, top: int = 1, distinct: bool = False) -> Answers:
        return decode(outputs, self.network.votes(), self.config.calibration, top, distinct).cpu()

    @torch.inference_mode()
    def concept_weights(self, queries: Queries) -> Tensor:
        """(Q, K): how each query is spread over the embeddings."""
        features = queries.phrases.vectors().to(self.device)
        return self.network.assigner(features, queries.texts).weights.cpu()[queries.phrase_of]

    def set_precision(self, precision: EncoderPrecision) -> bool:
        """float32 holds for the network too. Says whether an encoder has such a setting."""
        parse(_Precision, {"precision": precision})
        if precision == "float32":
            self.config.precision = "32-true"
        return self.source.set_precision(precision)

    def check_sizes(self, found: Sizes) -> None:
        if found != self.config.sizes:
            raise CiteError(f"The model takes features of {self.config.sizes}, not {found}.")

    def weights_digest(self) -> str:
        return tensors_digest(
            {name: value.cpu() for name, value in self.network.state_dict().items()}
        )

    def save(self, folder: Path) -> None:
        with replacing(folder, durable=True) as partial:
            write_tensors(partial / WEIGHTS, self.network.state_dict())
            if self.text_file:
                # A link, so that a sweep's runs share one PCA projection on disk.
                link_or_copy(self.text_file, partial / TEXT_STATE)
            config = self.config.model_dump(mode="json")
            parts = {group: _export(p, group, partial) for group, p in self.source.parts.items()}
            config |= {"features": self.source.gather(parts), "sizes": self.config.sizes._asdict()}
            write_json(partial / CONFIG, config)


def load_model(folder: Path, runtime: Runtime) -> Model:
    """Open a model folder, or the run folder that holds one."""
    if not (folder / CONFIG).exists() and (folder / "model" / CONFIG).exists():
        folder = folder / "model"
    config = read_config(folder)
    try:
        network = config.build_network()
        _load_weights(network, read_tensors(folder / WEIGHTS))
        source = FEATURES.build(config.features).place(runtime)
        for group, part in source.parts.items():
            _point_at_own_files(part, folder)
            if own_copy(folder, group).is_dir():
                part.use_copy(own_copy(folder, group))
        text_file = folder / TEXT_STATE if config.text_state else None
        if text_file:
            state = read_tensors(text_file)
            if tensors_digest(state) != config.text_state:
                raise DamagedFileError(f"{text_file} belongs to another model.")
            source.load_state(state)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error} Copy the model folder again, or retrain.") from error
    except CiteError as error:
        raise CiteError(f"{folder / CONFIG}: {error}") from error
    return Model(config, network.eval().to(runtime.device), source, text_file, runtime.device)


def own_copy(folder: Path, group: str) -> Path:
    """Where an exported folder holds an encoder's pretrained model."""
    return folder / f"pretrained_{group}"


def read_config(folder: Path) -> ModelConfig:
    path = folder / CONFIG
    if not path.is_file():
        raise CiteError(
            f"{folder} is not a saved model: it has no {CONFIG}. Give a run's model/ folder."
        )
    try:
        values = json.loads(path.read_text("utf-8-sig"))
        version = values["format_version"]
        if version > FORMAT_VERSION:
            raise CiteError(f"format {version} is newer than this release reads. Upgrade CITE.")
        return parse(ModelConfig, _from_format_1(values) if version == 1 else values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(
            f"{path} is damaged or not a CITE model's ({reason(error)})."
        ) from error
    except CiteError as error:
        raise CiteError(f"{path}: {error}") from error


def _from_format_1(values: dict[str, Any]) -> dict[str, Any]:
    encoders, region, phrase = map(values.pop, ("encoders", "region_size", "phrase_size"))
    if not encoders:
        features, key = {"name": "stored"}, 0
    elif "detector" in encoders:
        features, key = encoders["detector"] | {"name": "detector"}, region
    else:
        features, key = encoders | {"name": "encoders"}, 0
    sizes = Sizes(region, phrase - key, key)
    return values | {"format_version": FORMAT_VERSION, "features": features, "sizes": sizes}


def _load_weights(network: Network, weights: Tensors) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise DamagedFileError(f"{WEIGHTS} does not fit the network in {CONFIG}.") from error


def _export(part: Encoder, group: str, folder: Path) -> dict[str, Any]:
    """The part's settings, after copying the user's own files into the model folder."""
    settings = part.saved_settings()
    for setting in part.files:
        if source := getattr(part, setting):
            settings[setting] = f"{group}_{setting}{''.join(source.suffixes[-2:])}"
            shutil.copyfile(source, folder / settings[setting])
    return settings


def _point_at_own_files(part: Encoder, folder: Path) -> None:
    for setting in part.files:
        if name := getattr(part, setting):
            setattr(part, setting, folder / name.name)
