"""Noticing that a stream has changed, from its pixels alone. That costs far less than a classifier's pass."""

import torch
from torch import Tensor

from dtape_cli.diffusion.equalising import band_levels

MOST_STANDARD_ERRORS = 4
DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
DISTANCES = (1, 4)  # pixels; noise hides a smear at the nearer
FLAT = 1e-3  # less detail than this is rounding


def _detail(x: Tensor, down: int, right: int) -> Tensor:
    """The log of how much pixels differ from those at this offset."""
    difference = x - x.roll((down, right), (2, 3))
    size = difference.abs().mean((1, 2, 3))
    return (size + FLAT).log()


def _orientation(grey: Tensor, distance: int) -> Tensor:
    levels = torch.stack([_detail(grey, distance * down, distance * right) for down, right in DIRECTIONS], 1)
    return levels - levels.mean(1, keepdim=True)


def appearance(x: Tensor) -> Tensor:
    """A row for each image: its mean colour, and its detail by frequency, by direction and in colour.

    Matching fits a filter to all three, and one that no longer suits the stream does harm.
    """
    grey = x.mean(1, keepdim=True)
    orientations = [_orientation(grey, distance) for distance in DISTANCES]
    in_colour = _detail(x - grey, 1, 1) - _detail(grey, 1, 1)
    return torch.cat([x.mean((2, 3)), band_levels(x), *orientations, in_colour[:, None]], 1)


def has_changed(before: Tensor, now: Tensor) -> bool:
    variance = sum(one.var(0, correction=0) / len(one) for one in (before, now))
    gap = (before.mean(0) - now.mean(0)).square()
    return bool((gap > MOST_STANDARD_ERRORS**2 * variance + 1e-8).any())
