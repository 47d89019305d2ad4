"""What a grounding network and its criterion must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn

from cite.abilities import Can
from cite.boxes import best_iou
from cite.model.assignments import Assigner, Assignment
from cite.model.losses import ranking_loss
from cite.model.records import Instances, Outputs, Queries, Sizes
from cite.phrases import Phrases
from cite.registry import Component, Registry

type Losses = dict[str, Tensor]  # by name, each already weighted; training minimises their sum
# A training batch: `Queries`; sampled `Pairs`; `Queries` that ask each photo for every class; or
# none, for a network with nothing to learn.
type TrainsOn = Literal["queries", "pairs", "instances"] | None


class Network(nn.Module, ABC):
    assigner: Assigner

    @abstractmethod
    def forward(self, queries: Queries) -> Outputs:
        """Each query's candidates. `decode` turns them into answers."""

    def instances(self, queries: Queries) -> Instances:
        """Each query's candidates for `decode_instances`, which turns them into a box an object."""
        outputs = self(queries)
        return Instances.ranked(outputs.boxes, outputs.logits, outputs.presence)

    def forward_training(self, batch: Any) -> Any:
        """What the criterion takes, if that is more than `forward` gives."""
        return self(batch)

    def assigned_by(self, phrases: Phrases, texts: Sequence[str]) -> Tensor:
        """What its assigner takes of each phrase."""
        return phrases.vectors()

    def remembering(self) -> AbstractContextManager[None]:
        """Within it the weights stay as they are, and the same photos come several times."""
        return nullcontext()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The optimiser's groups, each with its weight decay."""
        return [{"params": list(self.parameters()), "weight_decay": 0.0}]

    @property
    def reads_captions(self) -> bool:
        return False

    def votes(self) -> bool:
        """Whether overlapping candidates pool their probability in `decode`."""
        return False


def decayed(network: nn.Module, decay: float) -> list[dict[str, Any]]:
    """Parameter groups with weight decay on the matrices alone."""
    matrices = [weight for weight in network.parameters() if weight.ndim > 1]
    vectors = [weight for weight in network.parameters() if weight.ndim <= 1]
    return [{"params": matrices, "weight_decay": decay}, {"params": vectors, "weight_decay": 0.0}]


class Criterion:
    """The probability of a query's candidates should fall on those that hit its target."""

    def __call__(self, outputs: Any, batch: Any) -> Losses:
        overlaps = best_iou(outputs.boxes.detach(), batch.targets)
        return {"ranking": ranking_loss(outputs.logits, overlaps, spread=0.5)}


class Architecture(Component):
    K: int = Field(default=4, ge=1, le=256, strict=True)  # concept embeddings
    M: int = Field(default=256, ge=1, le=2048, strict=True)  # values in each
    l1: float = Field(default=5e-5, ge=0)  # lambda, on the concept logits
    dropout: float = Field(default=0.0, ge=0, lt=1)

    trains_on: ClassVar[TrainsOn] = "queries"
    starts_well: ClassVar[bool] = False  # if so, the untrained network competes for best on val
    reads_words: ClassVar[bool] = False  # if so, its queries have `prompts`

    @abstractmethod
    def build(self, sizes: Sizes, assignment: Assignment) -> Network: ...

    def criterion(self, assigner: Assigner) -> Criterion:
        return Criterion()

    def needs(self) -> dict[Can, str]:
        """What the features must be able to do, and what to tell a user whose features cannot."""
        return {}

    def departures(self) -> list[str]:
        """How the network's inputs differ from the paper's."""
        return []


NETWORKS: Registry[Architecture] = Registry("model")
