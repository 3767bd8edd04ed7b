"""Muon (Jordan et al., 2024) for convolutions. torch's own takes only matrices, and needs bf16."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 4
MOMENTUM = 0.9


def orthogonalised(matrix: Tensor) -> Tensor:
    """With every singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weights in group["params"]:
            average = self.state[weights].setdefault("average", torch.zeros_like(weights))
            average.lerp_(weights.grad, 1 - MOMENTUM)
            nesterov = weights.grad.lerp(average, MOMENTUM)
            weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.sub_(orthogonalised(nesterov.flatten(1)).reshape(weights.shape), alpha=group["lr"])
