"""The ways to spread a phrase over the K concept embeddings."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from cite.errors import CiteError
from cite.model.layers import Block
from cite.registry import Component, Registry
from cite.storage import digest, pack_json, unpack_json
from cite.words import split_words


class TrainingPhrases(NamedTuple):
    """The train split as assignments see it. Both parts are computed only if called."""

    categorised: Callable[[], Iterable[tuple[str, Sequence[str]]]]  # canonical text, categories
    features: Callable[[], Tensor]  # of a seeded sample of the distinct phrases


class ConceptWeights(NamedTuple):
    weights: Tensor  # (N, K)
    logits: Tensor | None = None  # what the penalty applies to, if the weights are learned


class Assigner(nn.Module, ABC):
    """Its state is in `state_dict`, so it is saved with the network."""

    reads_text = False  # whether the weights come from a phrase's letters, which ONNX cannot read

    def fit(self, phrases: TrainingPhrases) -> None:
        """Learn whatever stays fixed during training."""

    @abstractmethod
    def forward(self, features: Tensor, texts: Sequence[str]) -> ConceptWeights: ...

    def penalty(self, logits: Tensor) -> Tensor:
        """(N, K) -> (N,): what lambda multiplies. The paper's is the L1 norm."""
        return logits.abs().sum(1)


class Assignment(Component):
    def count(self, wanted: int, categories: Iterable[Sequence[str]]) -> int:
        """K, given the one asked for and each training phrase's categories."""
        return wanted

    @abstractmethod
    def build(self, concepts: int, phrase_size: int, hidden: int) -> Assigner: ...


ASSIGNMENTS: Registry[Assignment] = Registry("assign")


@ASSIGNMENTS.register("learned")
class Learned(Assignment):
    penalty: Literal["l1", "entropy"] = "l1"  # model.l1 is its weight
    hard: bool = False  # attend to one embedding alone

    def build(self, concepts: int, phrase_size: int, hidden: int) -> Assigner:
        # K=1 is the Similarity Network, which has no concept weight branch.
        if concepts == 1:
            return ByHash(1, 0)
        return ConceptWeightBranch(self, concepts, phrase_size, hidden)


class ConceptWeightBranch(Assigner):
    def __init__(self, settings: Learned, concepts: int, phrase_size: int, hidden: int) -> None:
        super().__init__()
        self.settings = settings
        self.layers = nn.Sequential(Block(phrase_size, hidden), nn.Linear(hidden, concepts))

    def forward(self, features: Tensor, texts: Sequence[str]) -> ConceptWeights:
        logits = self.layers(features).float()
        if not self.settings.hard:
            return ConceptWeights(logits.softmax(1), logits)
        if self.training:  # one embedding is drawn, and the gradient is the soft choice's
            return ConceptWeights(F.gumbel_softmax(logits, hard=True), logits)
        return ConceptWeights(F.one_hot(logits.argmax(1), logits.shape[1]).float(), logits)

    def penalty(self, logits: Tensor) -> Tensor:
        if self.settings.penalty == "l1":
            return super().penalty(logits)
        return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


@ASSIGNMENTS.register("kmeans")
class KMeans(Assignment):
    seed: int = Field(default=0, ge=0)
    soft: bool = False  # weigh every embedding by how near its centre is

    def build(self, concepts: int, phrase_size: int, hidden: int) -> Assigner:
        return (NearCentres if self.soft else NearestCentre)(concepts, phrase_size, self.seed)


class NearestCentre(Assigner):
    def __init__(self, concepts: int, phrase_size: int, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.centres = nn.Buffer(torch.zeros(concepts, phrase_size))

    def fit(self, phrases: TrainingPhrases) -> None:
        from sklearn import cluster

        features, concepts = phrases.features().float(), len(self.centres)
        if len(features) < concepts:
            raise CiteError(
                f"model.K={concepts} is more than the {len(features)} training phrases."
            )
        clusters = cluster.KMeans(concepts, n_init=3, random_state=self.seed).fit(features.numpy())
        self.centres.copy_(torch.from_numpy(clusters.cluster_centers_))

    def distances(self, features: Tensor) -> Tensor:
        """Squared: (N, K). ONNX has no `cdist`, and autocast would round a matrix product."""
        return torch.stack([(features - centre).square().sum(1) for centre in self.centres], dim=1)

    def forward(self, features: Tensor, texts: Sequence[str]) -> ConceptWeights:
        nearest = self.distances(features).argmin(1)
        return ConceptWeights(F.one_hot(nearest, len(self.centres)).float())


class NearCentres(NearestCentre):
    """A softmax of the squared distances, in units of their spread over the centres."""

    def forward(self, features: Tensor, texts: Sequence[str]) -> ConceptWeights:
        distances = self.distances(features)
        spread = distances.std(1, correction=0, keepdim=True).clamp_min(1e-12)
        return ConceptWeights((-distances / spread).softmax(1))


@ASSIGNMENTS.register("random")
class Random(Assignment):
    seed: int = Field(default=0, ge=0)

    def build(self, concepts: int, phrase_size: int, hidden: int) -> Assigner:
        return ByHash(concepts, self.seed)


class ByHash(Assigner):
    """A phrase, seen or new, keeps one embedding for good, without a table."""

    def __init__(self, concepts: int, seed: int) -> None:
        super().__init__()
        self.concepts = concepts
        self.seed = seed
        self.reads_text = concepts > 1

    def forward(self, features: Tensor, texts: Sequence[str]) -> ConceptWeights:
        chosen = [int(digest(self.seed, text), 16) % self.concepts for text in texts]
        weights = F.one_hot(torch.tensor(chosen, dtype=torch.long), self.concepts).float()
        return ConceptWeights(weights.to(features.device, non_blocking=features.is_cuda))


@ASSIGNMENTS.register("coarse")
class Coarse(Assignment):
    def count(self, wanted: int, categories: Iterable[Sequence[str]]) -> int:
        found = {category for of_phrase in categories for category in of_phrase}
        if not found:
            raise CiteError(
                "assign=coarse makes an embedding for each phrase category, and this data set's "
                "training phrases have none. Use assign=learned, kmeans or random."
            )
        return len(found)

    def build(self, concepts: int, phrase_size: int, hidden: int) -> Assigner:
        return ByDictionary(concepts)


class ByDictionary(Assigner):
    """A training phrase gets the categories that it most often had.

    A new phrase gets those of its last word that ended a training phrase (its likely head noun),
    and failing that "other", or the commonest category where there is no such one.
    """

    def __init__(self, concepts: int) -> None:
        super().__init__()
        self.concepts = concepts
        self.reads_text = concepts > 1
        self.table: dict[str, Any] = {"categories": [], "phrases": {}, "heads": {}, "default": [0]}

    def fit(self, phrases: TrainingPhrases) -> None:
        Votes = Counter[tuple[str, ...]]
        by_phrase: dict[str, Votes] = defaultdict(Counter)
        by_head: dict[str, Votes] = defaultdict(Counter)
        overall: Votes = Counter()
        for text, categories in phrases.categorised():
            if vote := tuple(sorted(set(categories))):
                overall[vote] += 1
                by_phrase[text][vote] += 1
                for head in split_words(text)[-1:]:
                    by_head[head][vote] += 1
        names = sorted({category for vote in overall for category in vote})

        def winner(votes: Votes) -> list[int]:
            return [names.index(category) for category in votes.most_common(1)[0][0]]

        self.table = {
            "categories": names,
            "phrases": {text: winner(votes) for text, votes in by_phrase.items()},
            "heads": {head: winner(votes) for head, votes in by_head.items()},
            "default": [names.index("other")] if "other" in names else winner(overall),
        }

    def forward(self, features: Tensor, texts: Sequence[str]) -> ConceptWeights:
        weights = torch.zeros(len(texts), self.concepts)
        for row, text in enumerate(texts):
            weights[row, self._look_up(text)] = 1
        return ConceptWeights(weights.to(features.device, non_blocking=features.is_cuda))

    def _look_up(self, text: str) -> list[int]:
        if text in self.table["phrases"]:
            return self.table["phrases"][text]
        heads = self.table["heads"]
        known = (heads[word] for word in reversed(split_words(text)) if word in heads)
        return next(known, self.table["default"])

    def get_extra_state(self) -> Tensor:
        return pack_json(self.table)

    def set_extra_state(self, state: Tensor) -> None:
        self.table = unpack_json(state)
