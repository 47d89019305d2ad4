"""One interface to Grounding DINO, a bare OWL-ViT or OWLv2, and any saved CITE model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from cite.boxes import clip, extent, from_centres
from cite.features.hub import Snapshot, load_network, load_pretrained, snapshot
from cite.grounding.grounder import Grounder
from cite.grounding.loading import EARLIER, is_bundled, open_model
from cite.grounding.questions import Question
from cite.grounding.results import Hit, hits_of
from cite.model import Calibration, Outputs, decode
from cite.pipeline.cache import Cache, entry_path, read_entry
from cite.pipeline.lazy_photo import LazyPhoto
from cite.pipeline.phrase_store import PhraseStore
from cite.pipeline.region_store import open_store
from cite.runtime import EncoderPrecision, one_pass_at_a_time
from cite.storage import digest, write_tensors
from cite.words import normalise

DEFAULT_DETECTOR = EARLIER  # the weights of matching's default score were chosen with it


class Finder(ABC):
    @abstractmethod
    def prepare(self, phrases: Sequence[str]) -> None:
        """Called before several threads start to look for these phrases."""

    @abstractmethod
    def find(self, photo: LazyPhoto, prompts: Sequence[Sequence[str]]) -> list[list[Hit]]:
        """For each prompt, which holds one caption's phrases, each phrase's box."""


class ModelFinder(Finder):
    """It encodes a photo once, through the cache, and answers each phrase alone."""

    def __init__(self, grounder: Grounder, cache: Cache) -> None:
        self.grounder = grounder
        model = grounder.model
        self.store = open_store(model.source, cache, model.config.storage, model.whole_detail)
        self.phrases = PhraseStore(model.source)

    def prepare(self, phrases: Sequence[str]) -> None:
        self.store.prepare()
        self.phrases.remember(phrases)

    def find(self, photo: LazyPhoto, prompts: Sequence[Sequence[str]]) -> list[list[Hit]]:
        texts = list(dict.fromkeys(phrase for prompt in prompts for phrase in prompt))
        asked = [(self.store.of_photo(photo), Question(texts))] if texts else []
        answers = self.grounder.prompter.ground(asked, store=self.phrases)
        found = {hits[0].phrase: hits[0] for hits in chain(*answers)}
        # The rest of a caption can still be matched, by an encoder that knows its language.
        for phrase in self.grounder.prompter.refusals(texts):
            found[phrase] = replace(found[phrase], score=0.0, presence=0.0, present=False)
        return [[found[phrase] for phrase in prompt] for prompt in prompts]


class GroundingDino(Finder):
    """A box depends on the prompt's other phrases, so each prompt is a pass and a cache entry."""

    calibration = Calibration(threshold=0.35)  # its authors'

    def __init__(self, hub: Snapshot, device: torch.device, cache: Cache) -> None:
        self.hub = hub
        self.device = device
        self.group = cache.group("boxes", {"name": "grounding-dino", "revision": hub.revision})

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        from transformers import AutoProcessor, GroundingDinoForObjectDetection

        network = load_network(
            GroundingDinoForObjectDetection, self.hub.folder, use_safetensors=True
        )
        return network.float().to(self.device), load_pretrained(AutoProcessor, self.hub.folder)

    def prepare(self, phrases: Sequence[str]) -> None:
        _ = self.loaded

    def find(self, photo: LazyPhoto, prompts: Sequence[Sequence[str]]) -> list[list[Hit]]:
        key = photo.digest
        answers = []
        for prompt in prompts:
            path = entry_path(self.group, digest(key, list(prompt)))
            entry = read_entry(path) if key else None
            if prompt and not entry:
                entry = self._detect(photo.read(), prompt)
                if key:
                    write_tensors(path, entry)
            answers.append(self._hits(prompt, entry["boxes"], entry["scores"]) if entry else [])
        return answers

    def _hits(self, prompt: Sequence[str], boxes: Tensor, scores: Tensor) -> list[Hit]:
        outputs = Outputs(boxes[:, None], torch.zeros(len(boxes), 1), scores.logit())
        return list(chain(*hits_of(prompt, decode(outputs, calibration=self.calibration))))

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
        with one_pass_at_a_time(self.device):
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
    """`name` is a bundled model's, or a folder or hub id of any of the three kinds."""
    if not is_bundled(name) and snapshot(name, None, ("*.json",)).model_type == "grounding-dino":
        return GroundingDino(snapshot(name, None), device, cache)
    model = open_model(name, cache.runtime(device))
    if precision != "auto":
        model.set_precision(precision)
    return ModelFinder(Grounder(model), cache)
