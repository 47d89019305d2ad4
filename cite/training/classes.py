"""What a run takes from labels that name classes: its network, its classes and its tiles."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from cite.datasets import Dataset, Sample
from cite.errors import CiteError, reason
from cite.features import FeatureSource
from cite.features.hub import snapshot
from cite.grounding.saved import Model
from cite.images import photo_size
from cite.model.instances import InstanceHead
from cite.pipeline.batches import FeatureSplit
from cite.pipeline.photos import Photos
from cite.storage import Tensors
from cite.tiles import USUAL_TILES, Detail, SecondEncoder
from cite.words import normalise

MOST_PHRASES = 200  # with more distinct ones, a table's phrases are free text
MOST_CLASSES = 5000
PIXELS = 1536  # the longer side of the refiner's copy of a photo
TINY, TINY_SHARE = 1 / 48, 0.25  # of the photo's side, which is half a patch; of the objects
SAMPLED_PHOTOS = 50  # for the features' statistics; ten times as many for the objects' sizes


def are_few_phrases(samples: Iterable[Sample]) -> bool:
    """Too few to learn a language from. A network learns them as names, and garbles the rest."""
    seen = set()
    for phrase in (phrase for sample in samples for phrase in sample.phrases):
        seen.add(normalise(phrase.text))
        if phrase.caption or len(seen) > MOST_PHRASES:
            return False
    return True


def are_classes(samples: Iterable[Sample]) -> bool:
    """Whether labels list every object, or give a few recurring names to single objects."""
    if all(sample.exhaustive and not _merges(sample) for sample in samples):
        return True
    if not are_few_phrases(samples) or any(map(_merges, samples)):
        return False
    uses = Counter(normalise(phrase.text) for sample in samples for phrase in sample.phrases)
    return uses.total() >= 3 * len(uses)


def _merges(sample: Sample) -> bool:
    return any(len(phrase.targets) < len(phrase.boxes) for phrase in sample.phrases)


def distinct_names(names: Iterable[str], canonical: Callable[[str], str]) -> list[str]:
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(canonical(name), name)
    if len(first) > MOST_CLASSES:
        raise CiteError(
            f"The labels name {len(first):,} classes, and the limit is {MOST_CLASSES:,}. "
            "If they are free text, use model=reader."
        )
    return list(first.values())


def second_encoder(
    head: InstanceHead, source: FeatureSource, parent: Model | None
) -> tuple[SecondEncoder | None, int]:
    """At a pinned revision, and with the number of values that it gives."""
    if not head.encoder:
        return None, 0
    settings = SecondEncoder(model=head.encoder, cells=head.encoder_cells)
    if earlier := parent and parent.whole_detail.encoder:
        if (earlier.model, earlier.cells) != (settings.model, settings.cells):
            raise CiteError(
                f"init_from has model.encoder={earlier.model} model.encoder_cells={earlier.cells}. "
                "Give the same, since a photo is encoded once for both."
            )
        settings = earlier
    encoder = source.second_encoder(settings)
    try:
        pinned = settings.model_copy(update={"revision": encoder.hub.revision})
    except CiteError as error:
        raise CiteError(f"model.encoder: {error} model.encoder=null does without one.") from error
    return pinned, encoder.config["hidden_size"]


def choose_detail(
    head: InstanceHead, dataset: Dataset, train: Photos, encoder: SecondEncoder | None
) -> Detail:
    """Unless it trains on tiles, a model tiles only photos far larger than those it has seen."""
    longest, tiny = 0, []
    for sample in train.samples.select(_spread(len(train.samples), 10 * SAMPLED_PHOTOS)):
        width, height = photo_size(dataset.photo_path(sample))
        longest = max(longest, width, height)
        width, height = sample.size or (width, height)
        tiny += [
            max((x1 - x0) / width, (y1 - y0) / height) < TINY
            for phrase in sample.phrases
            for x0, y0, x1, y1 in phrase.boxes
        ]
    tiled = sum(tiny) > TINY_SHARE * len(tiny) if head.tiles is None else head.tiles
    return Detail(
        tiles=USUAL_TILES, large=0 if tiled else 2 * longest, pixels=PIXELS, encoder=encoder
    )


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def read_resnet(name: str | None) -> Tensors | None:
    if name is None:
        return None
    try:
        return load_file(Path(snapshot(name, None).folder, "model.safetensors"))
    except (CiteError, OSError, SafetensorError) as error:
        raise CiteError(
            f"model.refiner: {reason(error)} With model.refiner=null, it starts untrained."
        ) from error


def start_network(network: Any, train: FeatureSplit, resnet: Tensors | None) -> None:
    """`train` is from `asking_classes`."""
    counts: Counter[str] = Counter()
    for sample in train.photos.samples:
        counts.update({phrase.text: len(phrase.boxes) for phrase in sample.phrases})
    texts = network.settings.classes
    photos = map(train.regions, _spread(len(train), SAMPLED_PHOTOS).tolist())
    try:
        counted = torch.tensor([max(1, counts[text]) for text in texts])
        network.start(train.phrases.features(texts), counted, photos, resnet)
    except (KeyError, RuntimeError) as error:
        raise CiteError(
            f"model.refiner={network.settings.refiner} is not a ResNet-18 as timm saves it."
        ) from error
