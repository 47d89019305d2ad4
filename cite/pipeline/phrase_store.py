"""Fit the phrase encoder once, and keep a bounded table of phrase features."""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from cite import ranks
from cite.datasets import Sample
from cite.features import Corpus, Encoders, TextEncoder
from cite.pipeline.cache import Cache, entry_path, read_entry
from cite.pipeline.index import Samples
from cite.runtime import progress
from cite.storage import digest, read_tensors, write_tensors

log = logging.getLogger(__name__)

CORPUS_PHRASES = 100_000
CORPUS_SENTENCES = 200_000
TABLE_PHRASES = 100_000  # a split; at 6,000 values each, 1.2 GB on disk
CHUNK = 2048


class PhraseSource(Protocol):
    def canonical(self, phrase: str) -> str: ...

    def features(self, canonical: Sequence[str]) -> Tensor: ...

    def unknown_words(self, canonical: str) -> list[str]: ...

    def is_complete(self) -> bool:
        """Whether its split's features are all stored, so that no encoder has to run."""


@dataclass
class LivePhrases:
    encoders: Encoders

    def canonical(self, phrase: str) -> str:
        return self.encoders.text.canonical(phrase)

    def features(self, canonical: Sequence[str]) -> Tensor:
        return self.encoders.encode_phrases(canonical)

    def unknown_words(self, canonical: str) -> list[str]:
        return self.encoders.text.unknown_words(canonical)

    def is_complete(self) -> bool:
        return False


class RecentPhrases(LivePhrases):
    """Holds the features of the phrases that it was last told to remember."""

    def __init__(self, encoders: Encoders) -> None:
        super().__init__(encoders)
        self.known: dict[str, Tensor] = {}

    def remember(self, canonical: Sequence[str]) -> None:
        texts = list(dict.fromkeys(canonical))
        self.known = dict(zip(texts, self.features(texts), strict=True)) if texts else {}

    def features(self, canonical: Sequence[str]) -> Tensor:
        known = self.known
        new = [text for text in canonical if text not in known]
        encoded = iter(super().features(new) if new else ())
        return torch.stack([known[text] if text in known else next(encoded) for text in canonical])


class PhraseTable(LivePhrases):
    """A split's first distinct phrases, memory-mapped. The frequent ones all come early.

    Any other phrase is encoded when it is asked for.
    """

    def __init__(self, encoders: Encoders, state: str, samples: Samples, cache: Cache) -> None:
        super().__init__(encoders)
        texts = list(islice(distinct_phrases(samples, self), TABLE_PHRASES))
        group = cache.group("phrases", encoders.text.identity() | {"state": state})
        self.rows = {text: row for row, text in enumerate(texts)}

        def stored(chunk: list[str]) -> Tensor:
            path = entry_path(group, digest(chunk))
            if read_entry(path) is None:
                write_tensors(path, {"features": encoders.encode_phrases(chunk)})
            return read_tensors(path, verify=False)["features"]

        chunks = [texts[start : start + CHUNK] for start in range(0, len(texts), CHUNK)]
        if ranks.count() > 1:
            ranks.gather([len(stored(chunk)) for chunk in ranks.share(chunks)])
        self.chunks = [stored(chunk) for chunk in progress(chunks, "Encoding phrases", "chunk")]

    def is_complete(self) -> bool:
        return len(self.rows) < TABLE_PHRASES

    def features(self, canonical: Sequence[str]) -> Tensor:
        new = [text for text in canonical if text not in self.rows]
        encoded = iter(super().features(new) if new else ())
        places = (self.rows.get(text) for text in canonical)
        return torch.stack(
            [next(encoded) if at is None else self.chunks[at // CHUNK][at % CHUNK] for at in places]
        )


def distinct_phrases(
    samples: Iterable[Sample], source: PhraseSource | TextEncoder
) -> Iterator[str]:
    seen = set()
    for sample in samples:
        for phrase in sample.phrases:
            if (text := source.canonical(phrase.text)) not in seen:
                seen.add(text)
                yield text


def sample_corpus(train: Samples, source: PhraseSource | TextEncoder) -> Corpus:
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


def fit_text(text: TextEncoder, train: Samples, cache: Cache) -> Path | None:
    """Give the encoder its fitted state, and return the file that holds it, if it has any."""
    if type(text).fit is TextEncoder.fit:
        return None
    corpus = sample_corpus(train, text)
    folder = cache.group("text", text.identity() | {"corpus": digest(corpus)})
    path = folder / "state.safetensors"
    with FileLock(folder / "lock"):
        if read_entry(path) is None:
            log.info(
                f"Fitting phrase features on {len(corpus.phrases):,} distinct training phrases"
            )
            write_tensors(path, text.fit(corpus))
    text.load_state(read_tensors(path, verify=False))
    return path
