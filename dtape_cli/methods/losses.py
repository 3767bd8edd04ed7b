"""Measures on logits, one value an image."""

from torch import Tensor


def confidence(logits: Tensor) -> Tensor:
    return logits.softmax(-1).amax(-1)


def cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    return -(target.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def entropy(logits: Tensor) -> Tensor:
    return cross_entropy(logits, logits)


def symmetric_cross_entropy(one: Tensor, other: Tensor) -> Tensor:
    return (cross_entropy(one, other) + cross_entropy(other, one)) / 2
