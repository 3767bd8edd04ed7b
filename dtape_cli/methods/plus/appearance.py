"""Noticing that a stream has changed, from its pixels alone. That costs a hundredth of a classifier's pass."""

import torch
from torch import Tensor

from dtape_cli.diffusion.equalising import band_levels

MOST_STANDARD_ERRORS = 4


def appearance(x: Tensor) -> Tensor:
    """A row for each image: its mean colour, and the level of each frequency band."""
    return torch.cat([x.mean((2, 3)), band_levels(x)], 1)


def has_changed(before: Tensor, now: Tensor) -> bool:
    variance = sum(one.var(0, correction=0) / len(one) for one in (before, now))
    gap = (before.mean(0) - now.mean(0)).square()
    return bool((gap > MOST_STANDARD_ERRORS**2 * variance + 1e-8).any())
