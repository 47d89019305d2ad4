"""The paper's phrase features: word vectors, an HGLMM Fisher vector, then PCA."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import Field, PositiveInt, PrivateAttr, model_validator
from torch import Tensor
from torch.nn import functional as F

from cite.errors import CiteError
from cite.features import word_vectors
from cite.features.base import TEXT_ENCODERS, Corpus, TextEncoder, digest_of_given_file
from cite.features.fisher import Mixture, fit_mixture
from cite.features.hub import Snapshot
from cite.storage import Tensors, pack_json, unpack_json
from cite.words import split_words

# Far shorter than the usual lists, which drop "above", "between", "one" and "her".
STOP_WORDS = frozenset(
    "a an the this that these those of and or is are was were be been being "  # noqa: SIM905
    "has have had do does did to as at s which who there".split()
)
MAX_WORDS = 64  # of a phrase; the rest are ignored
MIXTURE_WORDS = 300_000
ICA_WORDS = 30_000
HUB_WORDS = 8_000  # common words that join the training words to fit ICA and the mixture
WORDS_PER_DIMENSION = 2  # with fewer, whitening magnifies noise
WORDS_PER_COMPONENT = 8
PHRASES_AT_ONCE = 128
FROM_CAPTIONS = {"contexts": word_vectors.count_contexts, "captions": word_vectors.train_word2vec}


@TEXT_ENCODERS.register("hglmm")
class Hglmm(TextEncoder):
    # "hub" for `model`, or one of FROM_CAPTIONS. With gensim, also a file or a download's name.
    vectors: str = "hub"
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    revision: str | None = None
    max_vocabulary: PositiveInt = 500_000  # entries read from a file
    caption_dimensions: PositiveInt = 300  # of vectors learned from the captions
    components: int = Field(default=30, ge=1, le=256)
    rounds: int = Field(default=10, ge=0)
    dimensions: PositiveInt = 6000
    phrases_per_dimension: PositiveInt = 8  # a small data set supports fewer dimensions
    pca_phrases: int = Field(default=12_000, ge=2)
    seed: int = Field(default=0, ge=0)

    _state: Tensors = PrivateAttr(default_factory=dict)
    _rows: dict[str, int] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _check_sample(self) -> Self:
        if self.pca_phrases <= self.dimensions:
            raise ValueError("pca_phrases must be larger than dimensions")
        return self

    @cached_property
    def hub(self) -> Snapshot:
        return self.find_model(self.model, self.revision)

    @cached_property
    def hub_words(self) -> word_vectors.HubWords:
        return word_vectors.HubWords(self.hub.folder)

    def pretrained(self) -> Snapshot | None:
        return self.hub if self.vectors == "hub" else None

    def saved_settings(self) -> dict[str, Any]:
        revision = self.hub.revision if self.vectors == "hub" else None
        return super().saved_settings() | {"revision": revision}

    def identity(self) -> dict[str, Any]:
        # Once fitted, the state holds the vectors, and their file is no longer needed.
        if self._state or self.vectors in ("hub", *FROM_CAPTIONS):
            return super().identity()
        path = word_vectors.locate(self.vectors)
        return super().identity() | {"vectors": digest_of_given_file(path, "text.vectors")}

    def canonical(self, phrase: str) -> str:
        words = split_words(phrase)
        return " ".join(([word for word in words if word not in STOP_WORDS] or words)[:MAX_WORDS])

    def unknown_words(self, phrase: str) -> list[str]:
        return [word for word in phrase.split() if not self._knows(word)]

    def fit(self, corpus: Corpus) -> Tensors:
        words, vectors = self._vocabulary(corpus)
        vectors = F.normalize(vectors.float()).half()
        if len(words) < 2 * WORDS_PER_DIMENSION or len(corpus.phrases) < 2:
            raise CiteError("The train split has too few distinct words to fit phrase features.")
        self._rows = {word: row for row, word in enumerate(words)}
        self._state = {"words": pack_json(words), "vectors": vectors}
        self._state |= _fit_ica(vectors[:ICA_WORDS].float(), self.seed)

        components = max(1, min(self.components, len(words) // WORDS_PER_COMPONENT))
        unmixed = self._unmix(vectors[:MIXTURE_WORDS])
        self._state |= fit_mixture(unmixed, components, self.rounds, self.seed)._asdict()

        supported = max(len(corpus.phrases) // self.phrases_per_dimension, 256)
        fisher = self._fisher_vectors(corpus.phrases[: self.pca_phrases])
        if not fisher.any():
            raise CiteError(f"text.vectors={self.vectors} has none of the training phrases' words.")
        return self._state | _fit_pca(fisher, min(self.dimensions, supported))

    def load_state(self, state: Tensors) -> None:
        self._state = state
        self._rows = {word: row for row, word in enumerate(unpack_json(state["words"]))}
        self.__dict__.pop("projection", None)

    @cached_property
    def projection(self) -> Tensor:
        return self._state["pca_axes"].to(self._device, torch.float32)

    def encode_phrases(self, phrases: Sequence[str]) -> Tensor:
        """A phrase with no known word gets zeros: the mean of the training phrases."""
        fisher = self._fisher_vectors(phrases)
        centred = (fisher - self._state["pca_mean"]) * fisher.any(dim=1, keepdim=True)
        return centred.to(self._device) @ self.projection.T

    def departures(self) -> list[str]:
        if "googlenews" in Path(self.vectors).name.lower().replace("-", ""):
            found = []
        else:
            source = self.model if self.vectors == "hub" else Path(self.vectors).name
            found = [f"word vectors come from {source}, not GoogleNews word2vec"]
        dimensions = len(self._state["pca_axes"])
        return found + [f"phrases have {dimensions} values, not 6000"] * (dimensions != 6000)

    def _vocabulary(self, corpus: Corpus) -> word_vectors.Vocabulary:
        if learn := FROM_CAPTIONS.get(self.vectors):
            return learn(corpus.sentences, self.caption_dimensions, self.seed)
        seen = list(dict.fromkeys(word for phrase in corpus.phrases for word in phrase.split()))
        if self.vectors != "hub":
            path = word_vectors.locate(self.vectors)
            return word_vectors.read_file(path, self.max_vocabulary, seen)
        common = self.hub_words.common_words(HUB_WORDS)
        words = list(dict.fromkeys([*common, *filter(self.hub_words.can_spell, seen)]))
        return words, self.hub_words.encode(words)

    def _knows(self, word: str) -> bool:
        return word in self._rows or (self.vectors == "hub" and self.hub_words.can_spell(word))

    def _unmix(self, vectors: Tensor) -> Tensor:
        centred = vectors.float() - self._state["ica_mean"]
        return 10 * F.normalize(centred @ self._state["ica_axes"].T)

    def _fisher_vectors(self, phrases: Sequence[str]) -> Tensor:
        mixture = Mixture(*(self._state[field] for field in Mixture._fields))
        result = torch.empty(len(phrases), 2 * mixture.locations.numel())
        rows = self._rows
        for start in range(0, len(phrases), PHRASES_AT_ONCE):
            chunk = [phrase.split() for phrase in phrases[start : start + PHRASES_AT_ONCE]]
            words = sorted({word for phrase in chunk for word in phrase})
            listed = [word for word in words if word in rows]
            spelled = [word for word in words if word not in rows and self._knows(word)]
            vectors = self._state["vectors"][[rows[word] for word in listed]]
            if spelled:
                vectors = torch.cat([vectors, F.normalize(self.hub_words.encode(spelled)).half()])
            counts = [[phrase.count(word) for word in listed + spelled] for phrase in chunk]
            result[start : start + len(chunk)] = mixture.fisher_vectors(
                self._unmix(vectors), torch.tensor(counts, dtype=torch.float32)
            )
        return result


def _fit_ica(vectors: Tensor, seed: int) -> Tensors:
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    # Layer normalisation leaves an encoder's vectors a dimension or two short of full rank.
    rank = int(torch.linalg.matrix_rank(vectors - vectors.mean(0), rtol=2e-3))
    count = max(1, min(rank, len(vectors) // WORDS_PER_DIMENSION))
    with warnings.catch_warnings():
        # The nearly Gaussian directions never settle, and any rotation of them serves.
        warnings.simplefilter("ignore", ConvergenceWarning)
        ica = FastICA(count, max_iter=50, random_state=seed).fit(vectors.numpy())
    return {
        "ica_mean": torch.from_numpy(ica.mean_).float(),
        "ica_axes": torch.from_numpy(ica.components_).float(),
    }


def _fit_pca(rows: Tensor, dimensions: int) -> Tensors:
    """Exact PCA through the rows' Gram matrix, the smaller one here. Centres `rows` in place."""
    mean = rows.mean(0)
    rows -= mean
    variances, weights = torch.linalg.eigh(rows @ rows.T)  # ascending
    count = max(1, min(dimensions, int((variances > 1e-5 * variances[-1]).sum())))
    axes = F.normalize(weights[:, -count:].flip(1).T @ rows)
    return {"pca_mean": mean, "pca_axes": axes.half()}
