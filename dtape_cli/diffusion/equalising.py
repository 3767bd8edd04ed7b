"""Bringing an image's contrast and spectrum back toward those of its domain, with no network.

The noise that a projection assumes would swamp a faint or blurred image, so `restore` does this first.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.datasets.names import CIFAR_SIZE

BANDS = (1.5, 3, 6, 12, 18, 26, 38)  # centres, in half-cycles across 32 pixels
SLOPE = 1.25  # amplitude falls about as frequency to this power, which would otherwise tilt each band
ORDINARY_VARIATION = 0.3  # of a band's log amplitude between pictures; this much is left alone
MOST_GAIN = math.log(8)
OUTLIERS, LEAST_RANGE = 0.005, 0.05
ORDINARY_TINT = 0.1  # how far a channel's mean lies from grey


def _middle_and_range(x: Tensor) -> tuple[Tensor, Tensor]:
    values = x.flatten(1)
    count = math.ceil(OUTLIERS * values.shape[1])
    low, high = (values.topk(count, largest=side).values[:, -1, None, None, None] for side in (False, True))
    return (low + high) / 2, (high - low).clamp_min(LEAST_RANGE)


def stretch(x: Tensor) -> Tensor:
    """Make each image span [0, 1]. Its tint grows no further than an ordinary one, or it would swamp a faint image."""
    colour = x.mean((2, 3), keepdim=True)
    tint = colour - colour.mean(1, keepdim=True)
    _, detail = _middle_and_range(x - tint)
    most_gain = (ORDINARY_TINT / tint.abs().amax(1, keepdim=True)).clamp_min(1)
    kept = (most_gain * detail).clamp_max(1)
    x = x - (1 - kept) * tint
    middle, extent = _middle_and_range(x)
    return ((x - middle) / extent + 0.5).clamp(0, 1)


@cache
def dct_matrix(side: int, device: torch.device) -> Tensor:
    index = np.arange(side)
    dct = np.cos(np.pi * (index + 0.5) * index[:, None] / side) * np.sqrt(np.where(index, 2, 1) / side)[:, None]
    return torch.tensor(dct, dtype=torch.float32, device=device)


@cache
def _band_tables(side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each coefficient's share in each band, and the weights that average a band's power."""
    index = np.arange(side)
    radius = np.hypot(index, index[:, None]) * CIFAR_SIZE / side
    octave = np.log(radius.clip(1e-6))
    shares = np.stack([np.interp(octave, np.log(BANDS), one) * (radius > 0) for one in np.eye(len(BANDS))])
    averages = shares * radius ** (2 * SLOPE) / shares.sum((1, 2), keepdims=True).clip(1e-9)
    shares_on, averages_on = (torch.tensor(table, dtype=torch.float32, device=device) for table in (shares, averages))
    return shares_on, averages_on


def band_levels(x: Tensor) -> Tensor:
    """The log amplitude of each image's brightness in each band."""
    dct = dct_matrix(x.shape[-1], x.device)
    _, averages = _band_tables(x.shape[-1], x.device)
    power = (dct @ x.mean(1) @ dct.T).square()
    return (torch.einsum("nhw,bhw->nb", power, averages) + 1e-8).log() / 2


def equalise(x: Tensor, typical: Tensor, may_cut: bool = True) -> Tensor:
    """For RGB in [0, 1]. Without `may_cut` it only boosts bands, which leaves noise white for a denoiser."""
    x = stretch(x)
    dct = dct_matrix(x.shape[-1], x.device)
    shares, _ = _band_tables(x.shape[-1], x.device)
    shortfall = typical.to(x.device) - band_levels(x)
    log_gains = F.softshrink(shortfall, ORDINARY_VARIATION).clamp(-MOST_GAIN if may_cut else 0, MOST_GAIN)
    gains = torch.einsum("nb,bhw->nhw", log_gains, shares).exp()[:, None]
    return stretch(dct.T @ (dct @ x @ dct.T * gains) @ dct)
