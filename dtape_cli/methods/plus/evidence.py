"""What logits say about a classifier without labels. Each measure holds for confident and unconfident models alike."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

RARE = 4  # images


def margins(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.unbind(1)
    return first - second


def clearance(logits: Tensor) -> float:
    """The mean margin of the less sure half: how far the decision boundaries keep from the images."""
    lower = margins(logits).sort().values[: (len(logits) + 1) // 2]
    return float(lower.mean())


def is_clustered(logits: Tensor) -> bool:
    """Whether the boundaries run through gaps. Cutting one cloud in two gives a ratio near 0.4."""
    return clearance(logits) > (0.5 + 0.5 / math.sqrt(len(logits))) * float(margins(logits).mean())


def class_counts(logits: Tensor) -> Tensor:
    return F.one_hot(logits.argmax(1), logits.shape[1]).sum(0)


def diversity(logits: Tensor) -> float:
    """The entropy of the predicted classes."""
    return float(torch.special.entr(class_counts(logits) / len(logits)).sum())


def surer_half(logits: Tensor) -> Tensor:
    """Marks the surer half of each predicted class, so that a doubtful class counts too. Rare ones share a half."""
    predicted, margin = logits.argmax(1), margins(logits)
    is_alike = predicted == predicted[:, None]
    is_rare = is_alike.sum(1) < RARE
    is_alike |= is_rare & is_rare[:, None]
    surer = (is_alike & (margin > margin[:, None])).sum(1)
    return 2 * surer < is_alike.sum(1)


def agreement(one: Tensor, other: Tensor) -> float:
    return float((one.argmax(1) == other.argmax(1)).float().mean())


def correlation(one: Tensor, other: Tensor) -> float:
    """Whether two sets of logits tell the images apart in the same way, whatever each adds to a class."""

    def centred(logits: Tensor) -> Tensor:
        logits = logits - logits.mean(0)
        return (logits - logits.mean(1, keepdim=True)).flatten()

    return float(F.cosine_similarity(centred(one), centred(other), dim=0))
