"""Ground phrases in photos, and detect their objects, with a saved model."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain, islice
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from PIL import Image

from cite.boxes import enclose, lies_in
from cite.errors import CiteError, PhotoError, catching
from cite.features import Can
from cite.grounding.loading import ModelName, open_model
from cite.grounding.prompts import ByPrompt, Prompter
from cite.grounding.questions import (
    PHRASES_AT_ONCE,
    Prompt,
    Prompts,
    Question,
    check_question,
    check_threshold,
    check_tiles,
    questions_for,
)
from cite.grounding.results import Hit, Hits
from cite.grounding.saved import Model
from cite.images import PhotoLike, photos_in
from cite.pipeline.batches import DETAILED_PHOTOS, MAX_PHOTOS
from cite.pipeline.cache import Cache
from cite.pipeline.detail import encode_detail, prepare_detail, with_detail
from cite.pipeline.lazy_photo import LazyPhoto
from cite.pipeline.region_store import live_regions
from cite.regions import Regions
from cite.runtime import EncoderPrecision, choose_device, map_on_cores, progress
from cite.tiles import NO_DETAIL, USUAL_TILES, Detail, tile_windows

log = logging.getLogger(__name__)

CONFIDENT = 0.5  # the score under which `ground` looks closer
SMALL = 1 / 8  # of a photo's side: the whole view is the better judge of larger objects
SPECK = 1 / 24  # one patch: the whole view may be sure of such an object, and still misplace it


@dataclass(frozen=True)
class EncodedPhoto:
    """A photo after the costly step. Give it to `ground` or `detect` as often as you like."""

    regions: Regions = field(repr=False)
    grounder: Grounder = field(repr=False)
    photo: PhotoLike = field(repr=False)
    # By the most tiles. Those that a question needs are encoded then, from `photo`.
    tiled: dict[int, Regions] = field(default_factory=dict, repr=False)


type Photo = PhotoLike | EncodedPhoto


class Grounder:
    def __init__(self, model: Model) -> None:
        if Can.ENCODE_PHOTOS not in model.source.can:
            raise CiteError(
                "This model was trained on stored features, so it has no encoders and cannot "
                "ground a photo. Evaluate it with dataset=hdf5, or train one from photos."
            )
        self.model = model
        self.prompter = Prompter(model)

    @property
    def threshold(self) -> float:
        """The `presence` under which a phrase counts as absent."""
        return self.model.config.calibration.threshold

    @property
    def classes(self) -> list[str]:
        """The names that the model was trained on, if it was trained on classes."""
        return self.model.all_classes

    def encode(self, photo: Photo) -> EncodedPhoto:
        """Do the costly step once, for a photo that will be asked about several times."""
        return self._encode(photo, NO_DETAIL)

    def _encode(self, photo: Photo, detail: Detail) -> EncodedPhoto:
        source, storage = self.model.source, self.model.config.storage
        lazy = LazyPhoto(photo.photo if isinstance(photo, EncodedPhoto) else photo)

        def detailed(whole: Regions, tiles: int) -> Regions:
            if lazy.read().size != whole.size:
                raise PhotoError(f"{lazy.source} has changed since it was encoded.")
            wanted = self.model.whole_detail.model_copy(update={"tiles": tiles, "large": 0})
            return with_detail(whole, encode_detail(source, lazy.read(), whole, wanted, storage))

        if not isinstance(photo, EncodedPhoto):
            photo = EncodedPhoto(detailed(live_regions(source, lazy, storage), 0), self, photo)
        if photo.grounder is not self:
            raise CiteError("This photo was encoded by another grounder. Encode it with this one.")
        if (tiles := self._tiles(photo, detail)) and tiles not in photo.tiled:
            photo.tiled[tiles] = detailed(photo.regions, tiles)
        return photo

    def _tiles(self, photo: EncodedPhoto, detail: Detail) -> int:
        """The limit on this photo's tiles, or 0 if it gets none."""
        size = photo.regions.size
        most = detail.most_tiles(size)
        return most if tile_windows(size, self.model.source.tile_side(), most) else 0

    def _regions(self, photo: EncodedPhoto, detail: Detail) -> Regions:
        return self._encode(photo, detail).tiled.get(self._tiles(photo, detail), photo.regions)

    @overload
    def ground(  # type: ignore[overload-overlap]
        self,
        photo: Photo,
        phrases: Prompts,
        caption: str | None = None,
        top: int = 1,
        tiles: int = USUAL_TILES,
    ) -> Hits: ...

    @overload
    def ground(
        self,
        photo: Iterable[Photo],
        phrases: Prompts | Iterable[Iterable[Prompt]],
        caption: str | Sequence[str | None] | None = None,
        top: int = 1,
        tiles: int = USUAL_TILES,
    ) -> list[Hits]: ...

    def ground(
        self, photo: Any, phrases: Any, caption: Any = None, top: int = 1, tiles: int = USUAL_TILES
    ) -> Any:
        """Find each phrase's best box.

        Args:
            photo: A path, a PIL image, an array or an encoded photo; or a list of them.
            phrases: What to find: text, or an `Example`. With a list of photos, also a list of
                phrases for each.
            caption: The sentence that the phrases come from; with a list of photos, also one for
                each. Without it, phrases are answered independently.
            top: Give up to so many distinct boxes for each phrase, best first.
            tiles: The most tiles in which to look closer at a large photo, for a phrase that the
                whole photo gives no confident box. 0 never looks closer.

        Returns:
            The hits, in the order of the phrases. For a list of photos, a list of those.

        Example:
            for hit in cite.load().ground("photo.jpg", ["a man", "a red hat"]):
                print(hit.phrase, hit.box, hit.score, hit.present)
        """
        if _is_one(photo):
            photos, questions = [photo], [check_question(phrases, caption, top)]
        else:
            photos = list(photo)
            questions = questions_for(len(photos), phrases, caption, top)
        results = _all_or_error(self.stream(photos, questions, top, tiles))
        return results[0] if _is_one(photo) else results

    def stream(
        self,
        photos: Sequence[Photo],
        questions: Sequence[Question],
        top: int = 1,
        tiles: int = USUAL_TILES,
    ) -> Iterator[Hits | PhotoError]:
        """Each photo's hits, or why it has none. Only one batch's features are held at a time."""
        check_tiles(tiles)
        prepare_detail(self.model.source, self.model.whole_detail)  # here, with all the cores
        prompts = dict.fromkeys(prompt for question in questions for prompt in question.phrases)
        self.prompter.check(list(prompts), detecting=False)
        self.prompter.check_captions(questions)
        detail = self.model.whole_detail.within(tiles)
        most = max((len(question.phrases) for question in questions), default=0)
        size = min(DETAILED_PHOTOS if detail.pixels else MAX_PHOTOS, PHRASES_AT_ONCE // (most or 1))
        encoded = map_on_cores(catching(partial(self._encode, detail=detail)), photos)
        for asked in batched(questions, size or 1, strict=False):
            batch = list(zip(islice(encoded, len(asked)), asked, strict=True))
            readable = [
                (self._regions(photo, detail), question)
                for photo, question in batch
                if not isinstance(photo, PhotoError)
            ]
            found = iter(self.prompter.ground(readable, top))
            for photo, question in batch:
                if isinstance(photo, PhotoError):
                    yield photo
                else:
                    hits = self._reconsidered(photo, question.phrases, next(found), top, tiles)
                    yield Hits(chain(*hits), photo.photo)
        encoded.close()

    def _reconsidered(
        self, photo: EncodedPhoto, prompts: list[Prompt], found: ByPrompt, top: int, tiles: int
    ) -> ByPrompt:
        """By `detect`: a class's plural encloses its objects, and a doubt gets a closer look."""
        is_large = self._tiles(photo, Detail(tiles=tiles))
        if not is_large and not self.model.config.classes:
            return found
        wanted = {}
        for place, (model, match) in enumerate(self.prompter.readers(prompts, detecting=False)):
            if match and match.plural and model.config.detail.pixels:
                wanted[place] = True
            elif is_large and not match and _is_doubtful(found[place][0], photo):
                wanted[place] = False
        asked = [prompts[place] for place in wanted]
        regions = self._regions(photo, self.prompter.detail(asked, detecting=True).within(tiles))
        detected = self.prompter.detect(regions, asked, None)
        for (place, is_plural), hits in zip(wanted.items(), detected, strict=True):
            best, *others = found[place]
            if is_plural and len(hits) > 1:
                group = replace(hits[0], box=enclose([hit.box for hit in hits]))
                found[place] = [group, *found[place]][:top]
            elif hits and hits[0].score > best.score and _extent(hits[0], photo) <= SMALL:
                found[place] = hits[:top]
            elif _extent(best, photo) <= SPECK and (same := _on_the_same(best, hits)):
                found[place] = [replace(best, box=same.box), *others]
        return found

    def detect(
        self,
        photo: Photo | Iterable[Photo],
        phrases: Prompts | None = None,
        threshold: float | None = None,
        tiles: int = USUAL_TILES,
    ) -> Any:
        """Find every instance of each phrase: a box an object, and none where there is none.

        Args:
            photo: A path, a PIL image, an array or an encoded photo; a list of them; or a folder.
            phrases: What to find: text, or an `Example`. By default, the model's own classes.
            threshold: The least `score`. By default the model's, which was chosen on val.
            tiles: The most tiles that a large photo is cut into. 0 never tiles.

        Returns:
            The hits, by phrase and then best first. For a list or a folder, a list of those, each
            with its `photo`. A folder's unreadable photos are logged and passed over.

        Example:
            hits = cite.load().detect("photo.jpg", ["person", "hat"])
            print(hits.counts, hits.boxes)
        """
        is_folder = isinstance(photo, str | PathLike) and Path(photo).is_dir()
        given: Any = photo
        photos = photos_in(Path(given)) if is_folder else [given] if _is_one(given) else list(given)
        outcomes = self.stream_detections(photos, phrases, threshold, tiles)
        if not is_folder:
            results = _all_or_error(outcomes)
            return results[0] if _is_one(photo) else results
        results = []
        for outcome in outcomes:
            if isinstance(outcome, PhotoError):
                log.warning(f"Skipped: {outcome}")
            else:
                results.append(outcome)
        return results

    def prompts_to_detect(self, phrases: Prompts | None) -> list[Prompt]:
        """Each once, since a repeated phrase would be counted twice."""
        if phrases is None and not self.classes:
            raise CiteError("This model has no classes of its own. Say what to find, as in 'hat'.")
        prompts = self.classes if phrases is None else check_question(phrases).phrases
        return list(dict.fromkeys(prompts))

    def stream_detections(
        self,
        photos: Sequence[Photo],
        phrases: Prompts | None = None,
        threshold: float | None = None,
        tiles: int = USUAL_TILES,
    ) -> Iterator[Hits | PhotoError]:
        """As `detect`, a photo at a time: its hits, or why it has none."""
        prompts = self.prompts_to_detect(phrases)
        check_threshold(threshold)
        check_tiles(tiles)
        prepare_detail(self.model.source, self.model.whole_detail)
        self.prompter.check(prompts, detecting=True)
        detail = self.prompter.detail(prompts, detecting=True).within(tiles)
        names = list(map(str, prompts))

        def detect(photo: Photo) -> Hits:
            encoded = self._encode(photo, detail)
            found = self.prompter.detect(self._regions(encoded, detail), prompts, threshold)
            return Hits(chain(*found), encoded.photo, names)

        outcomes = map_on_cores(catching(detect), photos)
        return iter(
            progress(outcomes, "Detecting", "photo", len(photos)) if photos[1:] else outcomes
        )


def _extent(hit: Hit, photo: EncodedPhoto) -> float:
    x0, y0, x1, y1 = hit.box
    return max(x1 - x0, y1 - y0) / max(photo.regions.size)


def _is_doubtful(hit: Hit, photo: EncodedPhoto) -> bool:
    return hit.score < CONFIDENT or _extent(hit, photo) <= SPECK


def _on_the_same(coarse: Hit, hits: list[Hit]) -> Hit | None:
    """The best of those that lie mostly in its box."""
    frame = torch.tensor([coarse.box])
    return next((hit for hit in hits if lies_in(torch.tensor([hit.box]), frame)), None)


def _is_one(photo: object) -> bool:
    kinds = str | bytes | PathLike | Image.Image | np.ndarray | EncodedPhoto
    return isinstance(photo, kinds) or not isinstance(photo, Iterable)


def _all_or_error(outcomes: Iterable[Hits | PhotoError]) -> list[Hits]:
    results = []
    for outcome in outcomes:
        if isinstance(outcome, PhotoError):
            raise outcome
        results.append(outcome)
    return results


def load(
    source: ModelName = None, device: str = "auto", precision: EncoderPrecision | None = None
) -> Grounder:
    """Load a model to ground phrases with.

    Args:
        source: A model folder, a run folder or a hub id, also of a bare OWL-ViT or OWLv2.
            By default the bundled model.
        device: auto, cpu, cuda or cuda:N.
        precision: auto, float32, bfloat16 or int8, in place of the model's own setting.

    Example:
        grounder = cite.load("google/owlvit-base-patch32", precision="float32")
    """
    model = open_model(source, Cache().runtime(choose_device(device)))
    if precision and not model.set_precision(precision) and precision not in ("auto", "float32"):
        raise CiteError(f"This model's encoders cannot run in {precision}.")
    return Grounder(model)
