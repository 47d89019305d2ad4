"""Fit the phrase encoder once, and keep a bounded table of phrase features."""

import logging
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from filelock import FileLock
from torch import Tensor

from cite import ranks
from cite.datasets import Sample
from cite.features import Can, Corpus, FeatureSource, Phrases
from cite.pipeline.cache import Cache, entry_path, read_entry
from cite.pipeline.index import Samples
from cite.regions import two_bytes
from cite.runtime import progress, require_main_process
from cite.storage import digest, read_tensors, write_tensors

log = logging.getLogger(__name__)

CORPUS_PHRASES = 100_000
CORPUS_SENTENCES = 200_000
TABLE_PHRASES = 100_000  # a split; at 6,000 values each, 1.2 GB on disk
RECENT_PHRASES = 10_000
CHUNK = 2048


class PhraseStore:
    """Phrases' features, rounded as in the cache. Those that it does not hold, it encodes."""

    def __init__(self, source: FeatureSource, complete: bool = False) -> None:
        self.source = source
        self.complete = complete  # whether its split needs no encoder to run
        self.chunks: list[Phrases] = []
        self.rows: dict[str, int] = {}

    def encode(self, canonical: Sequence[str]) -> Phrases:
        if Can.ENCODE_PHOTOS in self.source.can:  # stored features are only looked up
            require_main_process()
        return self.source.encode_phrases(canonical).map(two_bytes)

    def fields(self, canonical: Sequence[str]) -> dict[str, Any]:
        """Those of `Queries` that it fills in."""
        return {"phrases": self.features(canonical)}

    def hold(self, canonical: Iterable[str], load: Callable[[list[str]], Phrases]) -> None:
        """In place of those held so far. `load` gives a chunk's features."""
        texts = list(dict.fromkeys(canonical))
        chunks = progress(_chunked(texts), "Encoding phrases", "chunk")
        self.chunks, self.rows = list(map(load, chunks)), {t: row for row, t in enumerate(texts)}

    def remember(self, phrases: Iterable[str]) -> None:
        self.hold(map(self.source.canonical, phrases), self.features)

    def features(self, canonical: Sequence[str]) -> Phrases:
        by_chunk: dict[int | None, list[str]] = defaultdict(list)
        for text in canonical:
            by_chunk[self.rows[text] // CHUNK if text in self.rows else None].append(text)
        parts = [
            self.encode(texts)
            if chunk is None
            else self.chunks[chunk][[self.rows[text] % CHUNK for text in texts]]
            for chunk, texts in by_chunk.items()
        ]
        places = {text: place for place, text in enumerate(chain(*by_chunk.values()))}
        return Phrases.concatenate(parts)[[places[text] for text in canonical]]


class RecentPhrases(PhraseStore):
    """Keeps what it has encoded last. Threads may share it."""

    def __init__(self, source: FeatureSource) -> None:
        super().__init__(source)
        self.recent: OrderedDict[str, Phrases] = OrderedDict()
        self.lock = Lock()

    def features(self, canonical: Sequence[str]) -> Phrases:
        with self.lock:
            if new := list(dict.fromkeys(text for text in canonical if text not in self.recent)):
                encoded = self.encode(new)
                self.recent |= {text: encoded[[row]] for row, text in enumerate(new)}
            rows = [self.recent[text] for text in canonical]
            for text in canonical:
                self.recent.move_to_end(text)
            while len(self.recent) > RECENT_PHRASES:
                self.recent.popitem(last=False)
        return Phrases.concatenate(rows)


def phrase_table(
    source: FeatureSource, state: str, distinct: Iterable[str], cache: Cache
) -> PhraseStore:
    """Holds the first of these phrases, memory-mapped. The frequent ones all come early."""
    texts = list(islice(distinct, TABLE_PHRASES))
    store = PhraseStore(source, complete=len(texts) < TABLE_PHRASES)
    group = cache.group("phrases", source.cache_key("phrases") | {"state": state})

    def cached(chunk: list[str]) -> Phrases:
        path = entry_path(group, digest("by field", chunk))
        if read_entry(path) is None:
            write_tensors(path, vars(store.encode(chunk).map(Tensor.clone)))
        return Phrases(**read_tensors(path, verify=False))

    if ranks.count() > 1:
        ranks.gather([len(cached(chunk)) for chunk in ranks.share(_chunked(texts))])
    store.hold(texts, cached)
    return store


def _chunked(texts: list[str]) -> list[list[str]]:
    return [texts[start : start + CHUNK] for start in range(0, len(texts), CHUNK)]


def distinct_phrases(samples: Iterable[Sample], source: FeatureSource) -> Iterator[str]:
    seen = set()
    for sample in samples:
        for phrase in sample.phrases:
            if (text := source.canonical(phrase.text)) not in seen:
                seen.add(text)
                yield text


def sample_corpus(train: Samples, source: FeatureSource) -> Corpus:
    """A capped sample with a fixed seed, so that all the runs of a sweep share what is fitted."""
    shuffled = train.select(np.random.default_rng(0).permutation(len(train)))
    phrases = list(islice(distinct_phrases(shuffled, source), CORPUS_PHRASES))
    random.Random(0).shuffle(phrases)
    sentences = (
        sentence
        for sample in shuffled
        for sentence in dict.fromkeys(phrase.caption or phrase.text for phrase in sample.phrases)
    )
    return Corpus(phrases, list(islice(sentences, CORPUS_SENTENCES)))


def fit_text(source: FeatureSource, train: Samples, cache: Cache) -> Path | None:
    """Give the source its fitted state, and return the file that holds it, if it has any."""
    if not source.learns():
        return None
    corpus = sample_corpus(train, source)
    folder = cache.group("text", source.cache_key("phrases") | {"corpus": digest(corpus)})
    path = folder / "state.safetensors"
    with FileLock(folder / "lock"):
        if read_entry(path) is None:
            log.info(
                f"Fitting phrase features on {len(corpus.phrases):,} distinct training phrases"
            )
            write_tensors(path, source.fit(corpus))
    source.load_state(read_tensors(path, verify=False))
    return path
