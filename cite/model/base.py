"""What a grounding network must provide."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from pydantic import Field
from torch import Tensor, nn

from cite.model.assignments import Assigner, Assignment
from cite.model.records import Answers, Queries
from cite.registry import Component, Registry


class Network(nn.Module, ABC):
    assigner: Assigner

    @property
    def reads_captions(self) -> bool:
        return False

    @abstractmethod
    def loss(self, batch: Any) -> Tensor: ...

    @abstractmethod
    def answer(self, queries: Queries, with_captions: bool = False) -> Answers:
        """Score each query's candidates. The network must be in evaluation mode."""

    @abstractmethod
    def parameter_groups(self) -> list[dict[str, Any]]:
        """The optimiser's groups, each with its weight decay."""


class Architecture(Component):
    K: int = Field(default=4, ge=1, le=256, strict=True)
    M: int = Field(default=256, ge=1, le=2048, strict=True)
    l1: float = Field(default=5e-5, ge=0)  # lambda, on the concept logits
    dropout: float = Field(default=0.0, ge=0, lt=1)

    needs_detector: ClassVar[bool] = False  # it then trains on whole queries, not sampled pairs

    def departures(self) -> list[str]:
        """How the network's inputs differ from the paper's."""
        return []

    @abstractmethod
    def build(self, region_size: int, phrase_size: int, assignment: Assignment) -> Network: ...


NETWORKS: Registry[Architecture] = Registry("model")
