"""Ground phrases in photos with a saved model."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, chain, islice
from os import PathLike
from typing import Any, overload

import numpy as np
from PIL import Image

from cite.errors import CiteError, PhotoError, catching
from cite.features import Can
from cite.grounding.loading import ModelName, open_model
from cite.grounding.results import Hit, Hits, hits_of
from cite.grounding.saved import Model
from cite.images import PhotoLike
from cite.pipeline.batches import MAX_PHOTOS, asking, build_queries
from cite.pipeline.cache import Cache
from cite.pipeline.lazy_photo import LazyPhoto
from cite.pipeline.phrase_store import PhraseStore
from cite.pipeline.region_store import live_regions
from cite.regions import Regions
from cite.runtime import EncoderPrecision, choose_device, map_on_cores
from cite.words import normalise

MAX_CHARACTERS = 10_000  # of a phrase or a caption
PHRASES_AT_ONCE = 256  # also the most that one caption may have


@dataclass(frozen=True)
class EncodedPhoto:
    """A photo after the costly step. Give it to `ground` as often as you like."""

    regions: Regions = field(repr=False)
    grounder: Grounder = field(repr=False)
    photo: PhotoLike = field(repr=False)


type Photo = PhotoLike | EncodedPhoto
type Texts = str | Iterable[str]


@dataclass(frozen=True)
class Question:
    phrases: list[str]
    caption: str = ""


class Grounder:
    def __init__(self, model: Model) -> None:
        if Can.ENCODE_PHOTOS not in model.source.can:
            raise CiteError(
                "This model was trained on stored features, so it has no encoders and cannot "
                "ground a photo. Evaluate it with dataset=hdf5, or train one from photos."
            )
        self.model = model

    @property
    def threshold(self) -> float:
        """The `presence` under which a phrase counts as absent."""
        return self.model.config.calibration.threshold

    def encode(self, photo: Photo) -> EncodedPhoto:
        """Do the costly step once, for a photo that `ground` will be asked about several times."""
        if not isinstance(photo, EncodedPhoto):
            regions = live_regions(self.model.source, LazyPhoto(photo), self.model.config.storage)
            return EncodedPhoto(regions, self, photo)
        if photo.grounder is not self:
            raise CiteError("This photo was encoded by another grounder. Encode it with this one.")
        return photo

    @overload
    def ground(  # type: ignore[overload-overlap]
        self, photo: Photo, phrases: Texts, caption: str | None = None, top: int = 1
    ) -> Hits: ...

    @overload
    def ground(
        self,
        photo: Iterable[Photo],
        phrases: Texts | Iterable[Iterable[str]],
        caption: str | Sequence[str | None] | None = None,
        top: int = 1,
    ) -> list[Hits]: ...

    def ground(self, photo: Any, phrases: Any, caption: Any = None, top: int = 1) -> Any:
        """Find each phrase's best box.

        Args:
            photo: A path, a PIL image, an array or an encoded photo; or a list of them.
            phrases: What to find. With a list of photos, also a list of phrases for each.
            caption: The sentence that the phrases come from; with a list of photos, also one for
                each. Without it, phrases are answered independently.
            top: Give up to so many distinct boxes for each phrase, best first.

        Returns:
            The hits, in the order of the phrases. For a list of photos, a list of those.

        Example:
            for hit in cite.load().ground("photo.jpg", ["a man", "a red hat"]):
                print(hit.phrase, hit.box, hit.score, hit.present)
        """
        single = isinstance(photo, str | bytes | PathLike | Image.Image | np.ndarray | EncodedPhoto)
        if single or not isinstance(photo, Iterable):
            photos, questions = [photo], [check_question(phrases, caption, top)]
        else:
            photos = list(photo)
            questions = _questions_for(len(photos), phrases, caption, top)
        results = []
        for outcome in self.stream(photos, questions, top):
            if isinstance(outcome, PhotoError):
                raise outcome
            results.append(outcome)
        return results[0] if single else results

    def stream(
        self, photos: Sequence[Photo], questions: Sequence[Question], top: int = 1
    ) -> Iterator[Hits | PhotoError]:
        """Each photo's hits, or why it has none. Only one batch's features are held at a time."""
        self.model.source.prepare()  # here, with all the cores
        store = PhraseStore(self.model.source)
        most = max((len(question.phrases) for question in questions), default=0)
        size = min(MAX_PHOTOS, PHRASES_AT_ONCE // max(1, most)) or 1
        encoded = map_on_cores(catching(self.encode), photos)
        for asked in batched(questions, size, strict=False):
            store.remember(phrase for question in asked for phrase in question.phrases)
            batch = list(islice(encoded, len(asked)))
            pairs = zip(batch, asked, strict=True)
            readable = [
                (p.regions, question) for p, question in pairs if not isinstance(p, PhotoError)
            ]
            found = self.answer(readable, store, top)
            for photo in batch:
                yield photo if isinstance(photo, PhotoError) else Hits(next(found), photo.photo)
        encoded.close()

    def answer(
        self, asked: Sequence[tuple[Regions, Question]], store: PhraseStore, top: int = 1
    ) -> Iterator[list[Hit]]:
        """The hits for each photo's question. Long questions are taken in rounds."""
        hits: list[list[Hit]] = [[] for _ in asked]
        longest = max((len(question.phrases) for _, question in asked), default=0)
        for start in range(0, longest, PHRASES_AT_ONCE):
            samples = {
                place: asking(texts, question.caption)
                for place, (_, question) in enumerate(asked)
                if (texts := question.phrases[start : start + PHRASES_AT_ONCE])
            }
            photos = [asked[place][0] for place in samples]
            queries = build_queries(photos, list(samples.values()), store)
            outputs = self.model.outputs(queries).with_captions()
            found = iter(hits_of(queries.mentions, self.model.decode(outputs, top, distinct=True)))
            for place, sample in samples.items():
                hits[place] += chain(*islice(found, len(sample.phrases)))
        return iter(hits)


def _questions_for(count: int, phrases: Any, caption: Any, top: int) -> list[Question]:
    listed = _listed(phrases)
    shared = not listed or not all(isinstance(item, list | tuple) for item in listed)
    captions = caption if isinstance(caption, list | tuple) else [caption] * count
    each = [listed] * count if shared else listed
    for name, given in {"lists of phrases": each, "captions": captions}.items():
        if len(given) != count:
            raise CiteError(f"There are {count} photos, but {len(given)} {name}.")
    return [check_question(*pair, top) for pair in zip(each, captions, strict=True)]


def _listed(phrases: object) -> list:
    several = isinstance(phrases, Iterable) and not isinstance(phrases, str | bytes)
    return list(phrases) if several else [phrases]  # type: ignore[call-overload]


def check_question(phrases: Texts, caption: str | None, top: int) -> Question:
    texts = _listed(phrases)
    for number, text in enumerate(texts, start=1):
        check_text(text, f"Phrase {number}")
        if not normalise(text):
            raise CiteError(f"Phrase {number} is empty. Say what to look for, such as 'a red hat'.")
    if caption:
        check_text(caption, "The caption")
        if len(texts) > PHRASES_AT_ONCE:
            raise CiteError(f"A caption can have at most {PHRASES_AT_ONCE} phrases.")
    if not isinstance(top, int) or top < 1:
        raise CiteError(f"top must be a whole number of at least 1, not {top!r}.")
    return Question(texts, caption or "")


def check_text(text: object, name: str) -> None:
    if not isinstance(text, str):
        raise CiteError(f"{name} must be text, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise CiteError(f"{name} has more than {MAX_CHARACTERS:,} characters.")
    if re.search("[\ud800-\udfff]", text):  # how Python holds bytes that it could not decode
        raise CiteError(f"{name} is not valid Unicode. Check the encoding that it was typed in.")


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
