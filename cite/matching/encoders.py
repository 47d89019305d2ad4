"""Models that embed photos and texts in one space: CLIP, OpenCLIP, SigLIP, BLIP and BLIP-2."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from cite.errors import CiteError, import_extra, reason
from cite.features.frozen import Frozen, freeze
from cite.features.hub import SMALL_FILES, Snapshot, load_network, load_pretrained, snapshot
from cite.features.layers import Tower
from cite.runtime import EncoderPrecision, Runtime, choose_encoder_precision, one_pass_at_a_time

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
# OpenAI's ResNet-50 is published for OpenCLIP, and not for transformers.
ALIASES = {"RN50": "timm/resnet50_clip.openai"}
OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS = "open_clip_config.json", "open_clip_model.safetensors"
LOADING = threading.Lock()


class DualEncoder(ABC):
    """Embeddings are not normalised. A photo has several in BLIP-2, and the best one counts."""

    quantises = False  # whether it is known to stay accurate in 8 bits

    def __init__(self, hub: Snapshot, runtime: Runtime, precision: EncoderPrecision) -> None:
        self.hub = hub
        self.runtime = runtime
        self.device = runtime.device
        self.precision = choose_encoder_precision(precision, self.device, self.quantises)
        self.network: Any = None
        self.processor: Any = None  # for photos
        self.tokenizer: Any = None
        self.crops_centre = False  # whether the model sees only a photo's central square

    def identity(self) -> dict[str, Any]:
        name = type(self).__name__
        return {
            "name": name,
            "revision": self.hub.revision,
            "precision": self.precision,
            "version": 2,
        }

    def prepare(self) -> None:
        """Read the model, once, for whichever thread first meets something that is not cached."""
        with LOADING:
            if self.network is None:
                self.network = self.load().float().eval().requires_grad_(False).to(self.device)

    @torch.inference_mode()
    def photos(self, photos: Sequence[Image.Image]) -> Tensor:
        """-> (N, embeddings a photo, D)."""
        self.prepare()
        pixels = self.pixels(photos).to(self.device)
        with one_pass_at_a_time(self.device), self._autocast():
            embedded = self.embed_pixels(pixels)
        return embedded.reshape(len(photos), -1, embedded.shape[-1]).float().cpu()

    @torch.inference_mode()
    def texts(self, texts: Sequence[str]) -> Tensor:
        """-> (N, D). A text that is too long for the model is read from its start."""
        self.prepare()
        with self._autocast():
            return self.embed_texts(list(texts)).float().cpu()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.precision == "bfloat16")

    @abstractmethod
    def load(self) -> Any:
        """Set the processor and the tokenizer, and return the network."""

    @abstractmethod
    def pixels(self, photos: Sequence[Image.Image]) -> Tensor: ...

    @abstractmethod
    def embed_pixels(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def embed_texts(self, texts: list[str]) -> Tensor: ...


class Clip(DualEncoder):
    kind = "CLIPModel"
    padding = "longest"

    def load(self) -> Any:
        import transformers

        # A BLIP that was trained for captioning lacks some.
        advice = " Choose a model that was trained for retrieval."
        kind = getattr(transformers, self.kind)
        network = load_network(kind, self.hub.folder, advice=advice, weights_only=True)
        self.processor = load_pretrained(transformers.AutoImageProcessor, self.hub.folder)
        self.tokenizer = load_pretrained(transformers.AutoTokenizer, self.hub.folder)
        self.crops_centre = bool(getattr(self.processor, "do_center_crop", False))
        return network

    def pixels(self, photos: Sequence[Image.Image]) -> Tensor:
        return self.processor(list(photos), return_tensors="pt")["pixel_values"]

    def tokens(self, texts: list[str], text_config: Any) -> Any:
        return self.tokenizer(
            texts,
            padding=self.padding,
            truncation=True,
            max_length=text_config.max_position_embeddings,
            split_special_tokens=True,
            return_token_type_ids=False,
            return_tensors="pt",
        ).to(self.device)

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        return self.network.get_image_features(pixel_values=pixels).pooler_output

    def embed_texts(self, texts: list[str]) -> Tensor:
        tokens = self.tokens(texts, self.network.config.text_config)
        return self.network.get_text_features(**tokens).pooler_output


class FrozenLayers(nn.Module):
    """Stands in for all of a tower's layers. They take one photo or text at a time."""

    def __init__(self, load: Callable[[], Frozen]) -> None:
        super().__init__()
        self.load = cache(load)  # on first use: a search may need only the text tower

    def forward(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        with LOADING:
            frozen = self.load()
        return torch.cat([frozen(row[None].float()) for row in states])


class Siglip(Clip):
    kind = "SiglipModel"
    padding = "max_length"  # as it was trained; its accuracy collapses otherwise
    quantises = True

    def load(self) -> Any:
        network = super().load()
        if self.device.type == "cpu":
            towers = {"vision": network.vision_model, "text": network.text_model}
            for name, tower in towers.items():
                tower.encoder.layers = nn.ModuleList([FrozenLayers(self._frozen(name, tower))])
        return network

    def _frozen(self, name: str, tower: Any) -> Callable[[], Frozen]:
        shape = (1, *tower.embeddings.position_embedding.weight.shape)
        build = partial(Tower(tower.state_dict(), tower.config.to_dict()).layers, "encoder")
        named = self.identity() | {"stage": name}
        return partial(freeze, build, shape, self.precision, self.runtime, named)

    def embed_texts(self, texts: list[str]) -> Tensor:
        ids = self.tokens(texts, self.network.config.text_config)["input_ids"]
        return self.network.get_text_features(input_ids=ids).pooler_output


class Blip(Clip):
    kind = "BlipForImageTextRetrieval"

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        return self.network.vision_proj(self.network.vision_model(pixels)[0][:, 0])

    def embed_texts(self, texts: list[str]) -> Tensor:
        tokens = self.tokens(texts, self.network.config.text_config)
        return self.network.text_proj(self.network.text_encoder(**tokens)[0][:, 0])


class Blip2(Clip):
    kind = "Blip2ForImageTextRetrieval"

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        network = self.network
        queries = network.qformer(
            query_embeds=network.query_tokens.expand(len(pixels), -1, -1),
            encoder_hidden_states=network.vision_model(pixels)[0],
        )
        return network.vision_projection(queries[0])

    def embed_texts(self, texts: list[str]) -> Tensor:
        network = self.network
        tokens = self.tokens(texts, network.config.qformer_config)
        states = network.qformer(
            query_embeds=network.embeddings(input_ids=tokens["input_ids"]),
            query_length=0,
            attention_mask=tokens["attention_mask"],
        )
        return network.text_projection(states[0][:, 0])


class OpenClip(DualEncoder):
    def load(self) -> Any:
        open_clip = import_extra("open_clip", "An OpenCLIP model", "openclip")
        config = json.loads((self.hub.folder / OPEN_CLIP_CONFIG).read_bytes())
        text = config.get("model_cfg", {}).get("text_cfg", {})
        # OpenCLIP would hand these to transformers, whose options can run a repository's code.
        if text.get("hf_model_name") or "trust_remote_code" in (text.get("tokenizer_kwargs") or {}):
            raise CiteError(f"{self.hub.folder} needs a text tower from another repository.")
        name = f"local-dir:{self.hub.folder}"
        try:
            network, self.processor = open_clip.create_model_from_pretrained(name)
            self.tokenizer = open_clip.get_tokenizer(name)
        except (OSError, RuntimeError, ValueError, TypeError) as error:
            raise CiteError(f"Cannot load {self.hub.folder}: {reason(error)}") from error
        resizing = network.visual.preprocess_cfg.get("resize_mode", "shortest")
        self.crops_centre = resizing == "shortest"
        return network

    def pixels(self, photos: Sequence[Image.Image]) -> Tensor:
        return torch.stack([self.processor(photo) for photo in photos])

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        return self.network.encode_image(pixels)

    def embed_texts(self, texts: list[str]) -> Tensor:
        return self.network.encode_text(self.tokenizer(texts).to(self.device))


FAMILIES: dict[str, type[DualEncoder]] = {
    "clip": Clip,
    "siglip": Siglip,
    "blip": Blip,
    "blip-2": Blip2,
}


def load_encoder(name: str, runtime: Runtime, precision: EncoderPrecision) -> DualEncoder:
    """From a hub name or a folder. The weights are read when they are first needed."""
    name = ALIASES.get(name, name)
    described = snapshot(name, None, ("*.json",))
    choices: list[tuple[type[DualEncoder], str]] = []
    if family := FAMILIES.get(described.model_type):
        # OpenAI's and Salesforce's older repositories have only the second, read as tensors alone.
        choices += [(family, "model*.safetensors"), (family, "pytorch_model*.bin")]
    if (described.folder / OPEN_CLIP_CONFIG).is_file():
        choices.append((OpenClip, OPEN_CLIP_WEIGHTS))
    for kind, weights in sorted(choices, key=lambda c: not any(described.folder.glob(c[1]))):
        hub = snapshot(name, None, (*SMALL_FILES, weights))
        if any(hub.folder.glob(weights)):
            return kind(hub, runtime, precision)
    raise CiteError(f"{name} is not a CLIP, OpenCLIP, SigLIP, BLIP or BLIP-2 model with weights.")
