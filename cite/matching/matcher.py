"""Score photos against captions, doing each piece of work once however many pairs share it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from cite.errors import CiteError, PhotoError, catching
from cite.grounding.detectors import DEFAULT_DETECTOR, Finder, load_finder
from cite.grounding.questions import check_text
from cite.images import PhotoLike, photo_size
from cite.matching.chat import Endpoint, LocalModel
from cite.matching.default import Calibrated
from cite.matching.embeddings import Embeddings
from cite.matching.encoders import DEFAULT_ENCODER, load_encoder
from cite.matching.fusion import Fusion
from cite.matching.methods import Evidence, Match, Method
from cite.matching.parts import Decomposer, Parts, from_triplets
from cite.matching.prompting import Prompted
from cite.matching.tagger import Tagger
from cite.matching.views import WHOLE
from cite.pipeline.cache import Cache
from cite.pipeline.lazy_photo import LazyPhoto
from cite.runtime import EncoderPrecision, choose_device, map_on_cores, progress
from cite.words import normalise

METHODS: dict[str, Method] = {
    "global": Method(),
    "gclip": Fusion(),
    "gclip-enclosing": Fusion(relation="enclosing"),
    "gclip-triplets": Fusion(per_triplet=True),
    "comclip-softmax": Fusion(weighting="softmax"),
    "comclip-sum": Fusion(weighting="sum"),
    "default": Calibrated(),
}
MAX_PARTS = 64  # entities of one caption


class Query(NamedTuple):
    caption: str
    given: Parts | None = None  # in place of the decomposer's


Scored = dict[Query, list[Match]]  # a match for each method


class Matcher:
    """`llm` is a chat model on the hub or in a folder or, with `llm_url`, that endpoint's model."""

    def __init__(
        self,
        encoder: str = DEFAULT_ENCODER,
        detector: str | PathLike[str] = DEFAULT_DETECTOR,
        llm: str | None = None,
        llm_url: str | None = None,
        llm_timeout: float = 60,
        device: str = "auto",
        precision: EncoderPrecision = "auto",
        cache_dir: str | PathLike[str] | None = None,
    ) -> None:
        self.device = choose_device(device)
        self.cache = Cache(Path(cache_dir) if cache_dir else None)
        self.detector, self.precision = str(detector), precision
        self.decomposer: Decomposer = Tagger()
        if llm_url and not llm:
            raise CiteError("Name the endpoint's model too, with --llm.")
        if llm:
            chat = Endpoint(llm_url, llm, llm_timeout) if llm_url else LocalModel(llm, self.device)
            self.decomposer = Prompted(chat, self.cache)
        runtime = self.cache.runtime(self.device)
        self.embeddings = Embeddings(load_encoder(encoder, runtime, precision), self.cache)

    @cached_property
    def finder(self) -> Finder:
        return load_finder(self.detector, self.device, self.cache, self.precision)

    def match(
        self,
        photo: PhotoLike,
        caption: str,
        method: str | Method = "default",
        triplets: Iterable[str | Sequence[str]] | None = None,
    ) -> Match:
        query = make_query(caption, triplets)
        if isinstance(photo, str | PathLike):
            photo_size(photo)  # a wrong name should not wait for the models
        (scored,) = self.score([(photo, [query])], [find_method(method)])
        if isinstance(scored, PhotoError):
            raise scored
        return scored[query][0]

    def score(
        self, asked: Sequence[tuple[PhotoLike, Sequence[Query]]], methods: Sequence[Method]
    ) -> Iterator[Scored | PhotoError]:
        """For each photo, its queries' matches. Every pair is treated alike, and alone."""
        grounds = any(method.grounds for method in methods)
        queries = list(dict.fromkeys(query for _, of_photo in asked for query in of_photo))
        parts = self._decompose(queries) if grounds else dict.fromkeys(queries, Parts())
        wanted = [query.caption for query in queries]
        for method in methods:
            wanted += [text for of_query in parts.values() for text in method.texts(of_query)]
        fixed = self.embeddings.held(text for method in methods for text in method.fixed_texts())
        texts = fixed | self.embeddings.texts(wanted)
        prompts = {query: [entity.phrase for entity in parts[query].entities] for query in queries}
        phrases = [phrase for prompt in prompts.values() for phrase in prompt]
        if phrases:
            self.finder.prepare(phrases)

        def score_photo(job: tuple[PhotoLike, Sequence[Query]]) -> Scored:
            photo, own = LazyPhoto(job[0]), list(dict.fromkeys(job[1]))
            own_prompts = [prompts[query] for query in own]
            found = self.finder.find(photo, own_prompts) if phrases else [[] for _ in own]
            further = (
                view
                for query, boxes in zip(own, found, strict=True)
                for method in methods
                for view in method.views(parts[query], boxes)
            )
            views = self.embeddings.views(photo, [WHOLE, *further])
            kept: dict[Method, float] = {}
            return {
                query: [
                    method.score(Evidence(query.caption, parts[query], boxes, texts, views, kept))
                    for method in methods
                ]
                for query, boxes in zip(own, found, strict=True)
            }

        scored = map_on_cores(catching(score_photo), asked)
        yield from progress(scored, "Scoring", "photo", len(asked))

    def _decompose(self, queries: Sequence[Query]) -> Mapping[Query, Parts]:
        parts = {}
        for query in progress(queries, "Decomposing", "caption"):
            parts[query] = query.given or self.decomposer.decompose(query.caption)
            if len(parts[query].entities) > MAX_PARTS:
                raise CiteError(
                    f"The caption that starts {query.caption[:40]!r} has more than {MAX_PARTS} "
                    "entities. Match its sentences one at a time."
                )
        return parts


def make_query(caption: str, triplets: Iterable[str | Sequence[str]] | None = None) -> Query:
    check_text(caption, "The caption")
    if not normalise(caption):
        raise CiteError("The caption is empty. Describe a photo, as in 'a man holding a sign'.")
    listed = [triplets] if isinstance(triplets, str) else list(triplets or ())
    return Query(caption, from_triplets(listed) if listed else None)


def find_method(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    if method not in METHODS:
        raise CiteError(f"The method {method!r} is not one of {', '.join(METHODS)}.")
    return METHODS[method]
