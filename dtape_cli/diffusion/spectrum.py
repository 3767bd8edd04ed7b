"""Matching a stream's spectrum to that of its domain.

One image shows only broad bands. Many together show each direction and colour, so a smear or a tint can be undone.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.diffusion.equalising import MOST_GAIN, dct_matrix, stretch

COLOUR_AXES = ((1.0, 1.0, 1.0), (1.0, 0.0, -1.0), (1.0, -2.0, 1.0))  # brightness first
LEAST_POWER = 1e-5  # about that of rounding to 8 bits
MOST_CUT, MOST_COLOUR_GAIN = 2.5, 0.5  # in log amplitude; faint colour is mostly noise


@cache
def _colour_axes(device: torch.device) -> Tensor:
    return F.normalize(torch.tensor(COLOUR_AXES, device=device), dim=1)


def spectrum(x: Tensor) -> Tensor:
    """The DCT of each stretched image, along each colour axis."""
    dct = dct_matrix(x.shape[-1], x.device)
    return dct @ torch.einsum("ac,nchw->nahw", _colour_axes(x.device), stretch(x)) @ dct.T


def mean_levels(spectra: Tensor) -> Tensor:
    """The log amplitude of each coefficient, over the images."""
    return (spectra.square() + LEAST_POWER).log().mean(0) / 2


def matched(spectra: Tensor, levels: Tensor, typical: Tensor) -> Tensor:
    """The images of a stream that has these levels, moved to the typical ones."""
    shortfall = typical - levels
    shortfall[:, 0, 0] = 0  # the mean colour is no detail, so it must not sway its neighbours
    log_gains = F.avg_pool2d(shortfall, 3, 1, 1, count_include_pad=False).clamp(-MOST_CUT, MOST_GAIN)
    log_gains[1:].clamp_(max=MOST_COLOUR_GAIN)
    log_gains[:, 0, 0] = 0  # nor they it
    dct = dct_matrix(spectra.shape[-1], spectra.device)
    along_axes = dct.T @ (spectra * log_gains.exp()) @ dct
    return stretch(torch.einsum("ac,nahw->nchw", _colour_axes(spectra.device), along_axes))
