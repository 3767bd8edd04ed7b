"""Estimating how much noise an image already has."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

WHITE_GAIN = 6  # of second differences both ways, on white noise
PATCH, QUIET_SHARE = 8, 1 / 3


def _rms(x: Tensor) -> Tensor:
    return x.square().mean((1, 2, 3), keepdim=True).sqrt()


def colour_noise(x: Tensor) -> Tensor:
    """From the finest diagonal Haar band, less its mean over the channels: real detail is nearly grey."""
    even = x[..., : x.shape[2] // 2 * 2, : x.shape[3] // 2 * 2]
    band = (even[..., ::2, ::2] - even[..., ::2, 1::2] - even[..., 1::2, ::2] + even[..., 1::2, 1::2]) / 2
    return _rms(band - band.mean(1, keepdim=True)) * math.sqrt(1.5)


def _finest_grey_detail(x: Tensor) -> Tensor:
    """Second differences both ways (Immerkær, 1996)."""
    grey = x.sum(1, keepdim=True) / math.sqrt(3)
    return grey.diff(n=2, dim=2).diff(n=2, dim=3)


def grey_noise(x: Tensor) -> Tensor:
    """Along the grey axis, which holds all the noise of a grey image and most that survives JPEG.

    Detail lives on this axis too, so the filter is sharper.
    """
    return _rms(_finest_grey_detail(x)) / WHITE_GAIN


def grain(x: Tensor) -> Tensor:
    """Noise that resizing or JPEG has smoothed still shows at half the size. So does detail, but not everywhere."""
    energies = F.avg_pool2d(_finest_grey_detail(F.avg_pool2d(x, 2)).square(), PATCH).flatten(1)
    quiet = energies.quantile(QUIET_SHARE, dim=1).view(-1, 1, 1, 1)
    return 2 * quiet.sqrt() / WHITE_GAIN


class NoiseLevel(NamedTuple):
    """Each image's sigma, along the grey axis and across colours. The first is never the smaller."""

    grey: Tensor
    colour: Tensor

    @classmethod
    def of(cls, x: Tensor, with_grain: bool = False) -> "NoiseLevel":
        colour = colour_noise(x)
        grey = grey_noise(x).maximum(colour)
        return cls(grey.maximum(grain(x)) if with_grain else grey, colour)

    def top_up(self, x: Tensor, sigma: Tensor, noise: Tensor) -> Tensor:
        """Bring both to at least `sigma`: a denoiser knows only noise that is alike in every direction."""
        along_grey = noise.mean(1, keepdim=True)
        grey, colour = ((sigma**2 - present**2).clamp_min(0).sqrt() for present in self)
        return x + grey * along_grey + colour * (noise - along_grey)
