"""Plain `nn.Module`s: networks, concept embeddings, assignments and losses."""

from cite.model import ranker, similarity
from cite.model.assignments import ASSIGNMENTS, Assigner, Assignment, TrainingPhrases
from cite.model.base import NETWORKS, Architecture, Network
from cite.model.records import Answers, Pairs, Queries

__all__ = [
    "ASSIGNMENTS",
    "NETWORKS",
    "Answers",
    "Architecture",
    "Assigner",
    "Assignment",
    "Network",
    "Pairs",
    "Queries",
    "TrainingPhrases",
    "ranker",
    "similarity",
]
