"""Loss terms."""

from torch import Tensor
from torch.nn import functional as F


def logistic_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean of log(1 + exp(-y x)) for labels of +1 and -1; 0 for no pairs."""
    return F.softplus(-labels * logits.float()).sum() / max(len(labels), 1)


def concept_l1(logits: Tensor | None, phrase_of: Tensor) -> Tensor | float:
    """The mean over queries of the concept logits' L1 norm. Fixed assignments have none."""
    return 0.0 if logits is None else logits.abs().sum(1)[phrase_of].mean()
