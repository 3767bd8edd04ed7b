"""Estimating how much noise an image already has."""

import math
from typing import NamedTuple

from torch import Tensor


def _rms(x: Tensor) -> Tensor:
    return x.square().mean((1, 2, 3), keepdim=True).sqrt()


def colour_noise(x: Tensor) -> Tensor:
    """From the finest diagonal Haar band, less its mean over the channels: real detail is nearly grey."""
    even = x[..., : x.shape[2] // 2 * 2, : x.shape[3] // 2 * 2]
    band = (even[..., ::2, ::2] - even[..., ::2, 1::2] - even[..., 1::2, ::2] + even[..., 1::2, 1::2]) / 2
    return _rms(band - band.mean(1, keepdim=True)) * math.sqrt(1.5)


def grey_noise(x: Tensor) -> Tensor:
    """Along the grey axis, which holds all the noise of a grey image and most that survives JPEG.

    Detail lives on this axis too, so the filter is sharper: second differences both ways (Immerkær, 1996).
    """
    grey = x.sum(1, keepdim=True) / math.sqrt(3)
    return _rms(grey.diff(n=2, dim=2).diff(n=2, dim=3)) / 6


class NoiseLevel(NamedTuple):
    """Each image's sigma, along the grey axis and across colours. The first is never the smaller."""

    grey: Tensor
    colour: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "NoiseLevel":
        colour = colour_noise(x)
        return cls(grey_noise(x).maximum(colour), colour)

    def top_up(self, x: Tensor, sigma: Tensor, noise: Tensor) -> Tensor:
        """Bring both to at least `sigma`: a denoiser knows only noise that is alike in every direction."""
        along_grey = noise.mean(1, keepdim=True)
        grey, colour = ((sigma**2 - present**2).clamp_min(0).sqrt() for present in self)
        return x + grey * along_grey + colour * (noise - along_grey)
