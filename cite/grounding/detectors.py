"""One interface to Grounding DINO, a bare OWL-ViT or OWLv2, and any saved CITE model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from cite.boxes import Box, clip, extent, from_centres
from cite.datasets import Phrase
from cite.features import Encoders
from cite.features.backbones import Backbone
from cite.features.detector import Detector
from cite.features.hub import Snapshot, load_pretrained, snapshot
from cite.grounding.baseline import detector_answers
from cite.grounding.grounder import Grounder, find_model
from cite.grounding.saved import load_model
from cite.model import Queries
from cite.pipeline.batches import build_queries
from cite.pipeline.cache import Cache, Storage, entry_path, read_entry
from cite.pipeline.lazy_photo import LazyPhoto
from cite.pipeline.phrase_store import RecentPhrases
from cite.pipeline.region_store import RegionStore
from cite.runtime import EncoderPrecision
from cite.storage import digest, write_tensors
from cite.words import normalise

DEFAULT_DETECTOR = "bundled"


class Found(NamedTuple):
    """A phrase's best box."""

    box: Box
    score: float
    present: bool


class Finder(ABC):
    @abstractmethod
    def prepare(self, phrases: Sequence[str]) -> None:
        """Called before several threads start to look for these phrases."""

    @abstractmethod
    def find(self, photo: LazyPhoto, prompts: Sequence[Sequence[str]]) -> list[list[Found]]:
        """For each prompt, which holds one caption's phrases, each phrase's box."""


class RegionFinder(Finder):
    """The bare detector. It encodes a photo once, and answers each phrase alone."""

    threshold = 0.1  # as in transformers

    def __init__(self, encoders: Encoders, cache: Cache, storage: Storage = "float16") -> None:
        self.encoders = encoders
        self.store = RegionStore(encoders, cache, storage)
        self.phrases = RecentPhrases(encoders)

    def prepare(self, phrases: Sequence[str]) -> None:
        self.encoders.prepare()
        self.phrases.remember([self.phrases.canonical(phrase) for phrase in phrases])

    def best(self, queries: Queries) -> tuple[Tensor, Tensor]:
        """(Q, 4) boxes and (Q,) scores."""
        boxes, logits = detector_answers(queries).best()
        return boxes[:, 0], logits[:, 0].sigmoid()

    def find(self, photo: LazyPhoto, prompts: Sequence[Sequence[str]]) -> list[list[Found]]:
        texts = list(dict.fromkeys(phrase for prompt in prompts for phrase in prompt))
        found = {}
        if texts:
            asked = [[Phrase(text, []) for text in texts]]
            boxes, scores = self.best(
                build_queries([self.store.of_photo(photo)], asked, self.phrases)
            )
            for text, box, score in zip(texts, boxes.tolist(), scores.tolist(), strict=True):
                found[text] = Found(tuple(box), score, score >= self.threshold)
        return [[found[phrase] for phrase in prompt] for prompt in prompts]


class ModelFinder(RegionFinder):
    def __init__(self, grounder: Grounder, cache: Cache) -> None:
        super().__init__(grounder.encoders, cache, grounder.model.config.storage)
        self.model = grounder.model
        self.threshold = grounder.threshold

    def best(self, queries: Queries) -> tuple[Tensor, Tensor]:
        boxes, logits = self.model.answer(queries).best()
        return boxes[:, 0], self.model.config.calibration.scores(logits[:, 0])


class GroundingDino(Finder):
    """A box depends on the prompt's other phrases, so each prompt is a pass and a cache entry."""

    threshold = 0.35  # its authors'

    def __init__(self, hub: Snapshot, device: torch.device, cache: Cache) -> None:
        self.hub = hub
        self.device = device
        self.group = cache.group("boxes", {"name": "grounding-dino", "revision": hub.revision})

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        from transformers import AutoProcessor, GroundingDinoForObjectDetection

        network = load_pretrained(
            GroundingDinoForObjectDetection, self.hub.folder, use_safetensors=True
        )
        return network.float().to(self.device), load_pretrained(AutoProcessor, self.hub.folder)

    def prepare(self, phrases: Sequence[str]) -> None:
        _ = self.loaded

    def find(self, photo: LazyPhoto, prompts: Sequence[Sequence[str]]) -> list[list[Found]]:
        key = photo.digest
        answers = []
        for prompt in prompts:
            path = entry_path(self.group, digest(key, list(prompt)))
            entry = read_entry(path) if key else None
            if prompt and not entry:
                entry = self._detect(photo.read(), prompt)
                if key:
                    write_tensors(path, entry)
            rows = (
                zip(entry["boxes"].tolist(), entry["scores"].tolist(), strict=True) if entry else ()
            )
            answers.append([Found(tuple(box), s, s >= self.threshold) for box, s in rows])
        return answers

    @torch.inference_mode()
    def _detect(self, photo: Image.Image, prompt: Sequence[str]) -> dict[str, Tensor]:
        network, processor = self.loaded
        # Full stops and question marks part the phrases, so none may stay inside one.
        phrases = [normalise(phrase).replace(".", " ").replace("?", " ") for phrase in prompt]
        tokens = processor.tokenizer(
            "".join(f"{phrase}. " for phrase in phrases),
            truncation=True,
            max_length=network.config.max_text_len,
            split_special_tokens=True,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        first, last = tokens.pop("offset_mapping")[0].T
        pixels = processor.image_processor(photo, return_tensors="pt")
        outputs = network(**tokens.to(self.device), **pixels.to(self.device))
        # By token span: the decoded labels come back empty or merged.
        by_token = outputs.logits[0, :, : len(first)].sigmoid().cpu()  # (boxes, tokens)
        starts = accumulate((len(phrase) + 2 for phrase in phrases), initial=0)
        spans = [
            (first >= start) & (last <= start + len(phrase)) & (last > first)
            for phrase, start in zip(phrases, starts, strict=False)
        ]
        scores, best = torch.stack([(by_token * span).amax(1) for span in spans]).max(1)
        corners = from_centres(outputs.pred_boxes[0].cpu()[best])
        return {"boxes": clip(corners * extent(photo.size, corners), photo.size), "scores": scores}


def load_finder(
    name: str, device: torch.device, cache: Cache, precision: EncoderPrecision = "auto"
) -> Finder:
    """`name` is "bundled", or a folder or hub id of any of the three kinds."""
    if name != "bundled":
        hub = snapshot(name, None)
        if hub.model_type == "grounding-dino":
            return GroundingDino(hub, device, cache)
        if hub.model_type:
            settings = {"detector": {"model": name, "precision": precision}}
            return RegionFinder(Encoders.build(settings, device), cache)
    grounder = Grounder(load_model(find_model(name), device))
    for part in grounder.encoders.parts.values():
        if precision != "auto" and isinstance(part, Detector | Backbone):
            part.precision = precision
    return ModelFinder(grounder, cache)
