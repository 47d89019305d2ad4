"""A trained model, and the folder that holds it."""

import json
import shutil
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from cite.errors import CiteError, DamagedFileError, reason
from cite.features import FEATURES, Can, FeatureSource
from cite.features.base import Encoder
from cite.grounding.vocabulary import Vocabulary
from cite.model import (
    ASSIGNMENTS,
    NETWORKS,
    Answers,
    Architecture,
    BoxCalibration,
    Calibration,
    Instances,
    Network,
    Outputs,
    Queries,
    Sizes,
    decode,
)
from cite.pipeline.cache import Storage
from cite.pipeline.phrase_store import PhraseStore, RecentPhrases
from cite.pipeline.word_store import WordStore
from cite.registry import Settings, parse
from cite.runtime import EncoderPrecision, Precision, Runtime, autocast, choose_precision
from cite.storage import (
    Tensors,
    link_or_copy,
    read_tensors,
    replacing,
    tensors_digest,
    write_json,
    write_tensors,
)
from cite.tiles import NO_DETAIL, USUAL_TILES, Detail
from cite.wordings import Wordings, as_caption

FORMAT_VERSION = 7
LATIN = ["LATIN"]
CONFIG, WEIGHTS, TEXT_STATE = "config.json", "weights.safetensors", "text.safetensors"
TRAINED_ON = "trained_on.safetensors"
BASE = "base"  # the folder of the model that answers the phrases which this one was not taught


class ZeroShotScores(NamedTuple):
    """By default a detector's own, cut as in transformers."""

    presence: Calibration = Calibration(threshold=0.1)
    boxes: BoxCalibration = BoxCalibration(threshold=0.1)
    examples: BoxCalibration = BoxCalibration(threshold=0.1)
    crops: BoxCalibration = BoxCalibration(threshold=0.1)


# As benchmarks/zero_shot.py fits them on COCO photos, but for the threshold of `boxes`.
FITTED = {
    "google/owlvit-base-patch32": ZeroShotScores(
        Calibration(slope=1.64, intercept=5.48, threshold=0.52, accuracy=0.68),
        BoxCalibration(slope=1.03, intercept=1.71, gap=1.42, first=0.32, threshold=0.16),
        BoxCalibration(slope=1.11, intercept=0.07, threshold=0.175),
        BoxCalibration(slope=1.14, intercept=0.64, threshold=0.16),
    )
}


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
    calibration: Calibration = Calibration()  # of presence
    # With classes, the network answers only their wordings, and has these for `detect` too.
    classes: list[str] = Field(default=[])
    expressions: bool = False  # whether it also answers phrases whose subject is such a class
    scripts: list[str] | None = None  # those that it reads, if that is known
    detection: BoxCalibration | None = None  # if it has learned to detect
    # The classes that a network for free text learned that from. Its corrections do not carry over
    # to other things, so the untrained detector finds those.
    detected: list[str] | None = None
    detail: Detail = NO_DETAIL
    has_base: bool = False  # if not, the untrained detector answers other phrases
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
    base: Model | None = None
    captions: PhraseStore | None = None  # if it detects a phrase by `as_caption` of it
    # `Photos.marks` of all that it and its parents were trained on; unknown up to format 6.
    trained_on: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @classmethod
    def of_detector(cls, source: FeatureSource, sizes: Sizes, device: torch.device) -> Model:
        """The untrained detector, as a model like any other."""
        config = ModelConfig(
            network={"name": "zero_shot"},
            assignment={"name": "learned"},
            sizes=sizes,
            precision="32-true",
            calibration=_fitted(source).presence,
            detection=_fitted(source).boxes,
            scripts=LATIN,
            training={"departures": source.departures()},
        )
        return cls(
            config, config.build_network(), source, None, device, None, RecentPhrases(source)
        )

    @property
    def is_trained(self) -> bool:
        return self.config.network["name"] != "zero_shot"

    @property
    def all_classes(self) -> list[str]:
        """Its bases', and then its own."""
        earlier = self.base.all_classes if self.base else []
        return list(dict.fromkeys([*earlier, *self.config.classes]))

    @property
    def reads_captions(self) -> bool:
        return self.network.reads_captions or bool(self.base and self.base.reads_captions)

    @cached_property
    def zero_shot(self) -> Model:
        if not self.is_trained:
            return self
        return self.of_detector(self.source, self.config.sizes, self.device)

    @cached_property
    def by_example(self) -> Model:
        return self._for_examples(_fitted(self.source).examples)

    @cached_property
    def by_crop(self) -> Model:
        """Without its surroundings, an example gives lower logits."""
        return self._for_examples(_fitted(self.source).crops)

    def _for_examples(self, scores: BoxCalibration) -> Model:
        """No network has learned examples, and their logits are on a scale of their own."""
        changes = dict.fromkeys(("calibration", "detection"), scores)
        config = self.zero_shot.config.model_copy(update=changes)
        return replace(self.zero_shot, config=config, captions=None)

    @property
    def for_detection(self) -> Model:
        """From free text alone, a network learns which box is meant, and not which are objects."""
        has_detector = Can.SCORE_REGIONS in self.source.can
        return self.zero_shot if has_detector and not self.config.detection else self

    def detector_of(self, text: str) -> Model:
        """The one that detects a canonical phrase."""
        is_new = self._detected and self._detected.lacks(text)
        return self.zero_shot if is_new else self.for_detection

    @cached_property
    def _detected(self) -> Wordings | None:
        return Wordings(self.config.detected) if self.config.detected else None

    @property
    def general(self) -> Model:
        """The one that answers a phrase which names no class."""
        return (self.base or self.zero_shot).general if self.config.classes else self

    @cached_property
    def words(self) -> WordStore | None:
        reads_words = self.config.architecture().reads_words
        return WordStore(RecentPhrases(self.source)) if reads_words else None

    def unread_words(self, text: str, detecting: bool = False) -> list[str]:
        """Of a canonical phrase that this model answers itself."""
        if self.words:
            return []
        return self.source.unknown_words(as_caption(text) if detecting and self.captions else text)

    def _completed(self, queries: Queries) -> Queries:
        if self.words and queries.prompts is None:
            return replace(queries, **self.words.fields(queries.texts))
        return queries

    @cached_property
    def vocabulary(self) -> Vocabulary:
        config, selects = self.config, self.config.architecture().trains_on == "instances"
        return Vocabulary(config.classes, self.source, config.expressions, selects)

    @property
    def detection(self) -> BoxCalibration:
        return self.config.detection or BoxCalibration(**self.config.calibration.model_dump())

    @property
    def whole_detail(self) -> Detail:
        """What it takes from a photo to ground any phrase."""
        return self.config.detail | (self.base.whole_detail if self.base else NO_DETAIL)

    def detail(self, detecting: bool) -> Detail:
        """What the network takes from a photo besides its regions."""
        is_tiled = detecting and not self.config.classes and bool(self.config.detection)
        return Detail(tiles=USUAL_TILES) if is_tiled else self.config.detail

    @torch.inference_mode()
    def instances(self, queries: Queries) -> Instances:
        queries = self._completed(queries).to(self.device)
        with autocast(self.config.precision, self.device):
            return self.network.instances(queries)

    @torch.inference_mode()
    def outputs(self, queries: Queries) -> Outputs:
        queries = self._completed(queries).to(self.device)
        with autocast(self.config.precision, self.device):
            return self.network(queries)

    @torch.inference_mode()
    def decode(self, outputs: Outputs, top: int = 1, distinct: bool = False) -> Answers:
        return decode(outputs, self.network.votes(), self.config.calibration, top, distinct).cpu()

    @torch.inference_mode()
    def concept_weights(self, queries: Queries) -> Tensor:
        """(Q, K): how each query is spread over the embeddings."""
        phrases = self._completed(queries).phrases.to(self.device)
        features = self.network.assigned_by(phrases, queries.texts)
        return self.network.assigner(features, queries.texts).weights.cpu()[queries.phrase_of]

    def set_precision(self, precision: EncoderPrecision) -> bool:
        """float32 holds for the network too. Says whether an encoder has such a setting."""
        parse(_Precision, {"precision": precision})
        if self.base:
            self.base.set_precision(precision)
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
            partial.mkdir()
            if self.text_file:
                # A link, so that a sweep's runs share one PCA projection on disk.
                link_or_copy(self.text_file, partial / TEXT_STATE)
            write_tensors(partial / TRAINED_ON, {"photos": torch.from_numpy(self.trained_on)})
            parts = {group: _export(p, group, partial) for group, p in self.source.parts.items()}
            self._save_network(partial, self.source.gather(parts))

    def _save_network(self, folder: Path, features: dict[str, Any]) -> None:
        write_tensors(folder / WEIGHTS, self.network.state_dict())
        changes: dict[str, Any] = {"features": features, "sizes": self.config.sizes._asdict()}
        changes |= {"format_version": FORMAT_VERSION, "has_base": self.base is not None}
        write_json(folder / CONFIG, self.config.model_dump(mode="json") | changes)
        if self.base:
            self.base._save_network(folder / BASE, features)


def chosen_precisions(
    source: FeatureSource, precision: Precision, device: torch.device
) -> dict[str, str]:
    """What `auto` comes to, for each encoder and for the network."""
    parts = source.parts.items()
    encoders = {group: chosen for group, part in parts if (chosen := part.chosen_precision())}
    return {**encoders, "network": choose_precision(precision, device)}


def _fitted(source: FeatureSource) -> ZeroShotScores:
    return FITTED.get(source.model_dump().get("model", ""), ZeroShotScores())


def load_model(folder: Path, runtime: Runtime) -> Model:
    """Open a model folder, or the run folder that holds one."""
    if not (folder / CONFIG).exists() and (folder / "model" / CONFIG).exists():
        folder = folder / "model"
    config = read_config(folder)
    try:
        source = FEATURES.build(config.features).place(runtime)
        for group, part in source.parts.items():
            _point_at_own_files(part, folder)
            if config.format_version < 7:
                part.as_earlier()
            if own_copy(folder, group).is_dir():
                part.use_copy(own_copy(folder, group))
        text_file = folder / TEXT_STATE if config.text_state else None
        if text_file:
            state = read_tensors(text_file)
            if tensors_digest(state) != config.text_state:
                raise DamagedFileError(f"{text_file} belongs to another model.")
            source.load_state(state)
        model = _load_networks(folder, config, source, text_file, runtime.device)
        if (folder / TRAINED_ON).exists():
            model.trained_on = read_tensors(folder / TRAINED_ON)["photos"].numpy().copy()
        return model
    except DamagedFileError as error:
        raise DamagedFileError(f"{error} Copy the model folder again, or retrain.") from error
    except CiteError as error:
        raise CiteError(f"{folder / CONFIG}: {error}") from error


def _load_networks(
    folder: Path,
    config: ModelConfig,
    source: FeatureSource,
    text_file: Path | None,
    device: torch.device,
) -> Model:
    network, base = config.build_network(), None
    _load_weights(network, read_tensors(folder / WEIGHTS))
    if config.has_base:
        base = _load_networks(folder / BASE, read_config(folder / BASE), source, text_file, device)
    return Model(config, network.eval().to(device), source, text_file, device, base)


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
    return values | {"features": features, "sizes": sizes}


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
