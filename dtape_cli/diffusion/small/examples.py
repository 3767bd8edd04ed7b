"""Training examples: crops of clean pictures, with Gaussian noise of any colour and grain, and no other damage."""

import math

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from dtape_cli.datasets.pixels import Pixels
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.lowpass import resized

CROP = 96
ZOOMS = (1.0, 1.0, 1.5, 2.0)  # shrunken crops prepare the model for smaller sizes
LEAST_SIGMA, MEDIAN_SIGMA, MOST_SIGMA = 0.01, 0.33, 3.5
LOG_SIGMA_SPREAD = 0.85
WHITE_SHARE = 0.35  # the noise that samplers add. The rest is like a camera's
MOST_CAMERA_SIGMA = 1.2
GREY_GRAIN, COLOUR_GRAIN = 0.7, 1.3  # the widest, in pixels
GRAIN_REACH = 3


def crops(pixels: Pixels, count: int, rng: Generator, device: torch.device) -> Tensor:
    """In [-1, 1]. Small pictures come whole, and are never mirrored: they may be digits."""
    rows = rng.integers(len(pixels), size=count)
    size = pixels.shape[1]
    if size <= CROP:
        return to_tensor(pixels[rows], device) * 2 - 1
    side = min(size, round(CROP * rng.choice(ZOOMS)))
    corners = rng.integers(size - side + 1, size=(count, 2))
    cut = [pixels[row, top : top + side, left : left + side] for row, (top, left) in zip(rows, corners, strict=True)]
    x = resized(to_tensor(np.stack(cut), device), CROP)
    return (x.flip(3) if rng.random() < 0.5 else x) * 2 - 1


def _grainy(noise: Tensor, widths: Tensor) -> Tensor:
    """Each image's noise, smoothed by a Gaussian of its own width."""
    positions = torch.arange(noise.shape[-1], device=noise.device)
    distances = (positions - positions[:, None]).abs()
    exponents = -(distances**2) / (2 * widths.clamp_min(0.2) ** 2)
    is_far = (distances > GRAIN_REACH) | (exponents < -20)  # denormal weights would stall a CPU
    matrix = exponents.masked_fill(is_far, -math.inf).softmax(-1)
    return matrix @ noise @ matrix.mT


def add_noise(x0: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The noisy images, and the sigma that the network is told: that of the noise along the grey axis."""

    def uniform(low: float = 0, high: float = 1) -> Tensor:
        return low + (high - low) * torch.rand(len(x0), 1, 1, 1, generator=generator, device=x0.device)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=x0.device)

    sigma = (MEDIAN_SIGMA * (LOG_SIGMA_SPREAD * normal(len(x0), 1, 1, 1)).exp()).clamp(LEAST_SIGMA, MOST_SIGMA)
    white = normal(*x0.shape)
    along_grey = white.mean(1, keepdim=True)
    grey = _grainy(along_grey, uniform(-GREY_GRAIN, GREY_GRAIN))  # half have none
    colour = _grainy(white - along_grey, uniform(-0.3, COLOUR_GRAIN)) * uniform(-0.3, 1.7).clamp(0, 1.3)
    camera = x0 + sigma * (grey + colour)
    camera = torch.where(uniform() < 0.7, camera.clamp(-1, 1), camera)  # a file cannot hold more than white
    measured = (camera - x0).mean(1, keepdim=True).std((2, 3), keepdim=True) * math.sqrt(3)
    told = (measured * uniform(0.85, 1.25)).clamp(LEAST_SIGMA, MOST_SIGMA)  # as an estimate would be

    is_white = (uniform() < WHITE_SHARE) | (sigma > MOST_CAMERA_SIGMA)
    return torch.where(is_white, x0 + sigma * white, camera), torch.where(is_white, sigma, told)
