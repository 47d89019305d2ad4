"""Plain `nn.Module`s and functions: networks, assignments, criteria and decoding."""

from cite.model import instances, ranker, reader, similarity, zero_shot
from cite.model.assignments import ASSIGNMENTS, Assigner, Assignment, TrainingPhrases
from cite.model.base import NETWORKS, Architecture, Criterion, Losses, Network
from cite.model.decoding import Answers, Calibration, decode
from cite.model.detection import BoxCalibration, Detected, decode_instances
from cite.model.records import Instances, Outputs, Pairs, Queries, Sizes

__all__ = ["ASSIGNMENTS", "Assigner", "Assignment", "TrainingPhrases"]
__all__ += ["NETWORKS", "Architecture", "Criterion", "Losses", "Network"]
__all__ += ["Answers", "Calibration", "Outputs", "Pairs", "Queries", "Sizes", "decode"]
__all__ += ["BoxCalibration", "Detected", "Instances", "decode_instances"]
__all__ += ["instances", "ranker", "reader", "similarity", "zero_shot"]
