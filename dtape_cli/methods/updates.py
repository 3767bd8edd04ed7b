"""Changing weights: optimiser steps, moving averages and restores, each fused over all parameters."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

from dtape_cli.errors import UserError
from dtape_cli.methods.draws import generator

OptimiserName = Literal["adam", "sgd"]


def _unfrozen(parameters: Iterable[Tensor]) -> list[Tensor]:
    trained = [parameter.requires_grad_() for parameter in parameters if parameter.is_floating_point()]
    if not trained:
        raise UserError("This method trains normalisation layers, and the classifier has none. Choose another method.")
    return trained


def adam(parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    """Unfreezes the parameters, and returns their optimiser."""
    return torch.optim.Adam(_unfrozen(parameters), lr=lr, fused=True)


def sgd(parameters: Iterable[Tensor], lr: float, nesterov: bool = True) -> torch.optim.Optimizer:
    return torch.optim.SGD(_unfrozen(parameters), lr, momentum=0.9, nesterov=nesterov, foreach=True)


def make_optimiser(name: OptimiserName, parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    return adam(parameters, lr) if name == "adam" else sgd(parameters, lr)


def take_step(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()


@torch.no_grad()
def follow(follower: Iterable[Tensor], leader: Iterable[Tensor], momentum: float) -> None:
    """The update of an exponential moving average (EMA): follower ← momentum · follower + (1 - momentum) · leader"""
    torch._foreach_lerp_(list(follower), list(leader), 1 - momentum)


@torch.no_grad()
def restore_at_random(model: nn.Module, source: nn.Module, probability: float) -> None:
    """Return each scalar to its source value with this probability."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    device = parameters[0].device
    draws = torch.rand(sum(sizes), device=device, generator=generator(device))
    chosen = (draws < probability).float().split(sizes)
    # In each parameter's own layout, or the fused kernel would not take them.
    masks = [mask.as_strided(p.shape, p.stride()) for mask, p in zip(chosen, parameters, strict=True)]
    torch._foreach_lerp_(parameters, list(source.parameters()), masks)  # type: ignore[arg-type]
