"""How well a network denoises images that it has not seen: figures, and a picture."""

import io
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dtape_cli.devices import to_pixels
from dtape_cli.diffusion.small.network import SmallUNet

NOISE_LEVELS = (0.05, 0.1, 0.2, 0.4)  # as shares of white
SHOWN_LEVEL, SHOWN_IMAGES, SHOWN_SIDE = 0.2, 6, 128


class Score(NamedTuple):
    noise: float
    noisy_psnr: float
    denoised_psnr: float


def _psnr(x: Tensor, clean: Tensor) -> float:
    return float(-10 * (x.clamp(0, 1) - clean).square().mean().log10())


@torch.no_grad()
def _noisy_and_denoised(network: SmallUNet, clean: Tensor, level: float) -> tuple[Tensor, Tensor]:
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(clean.device)
    noisy = clean + level * noise
    denoised = [network(image * 2 - 1, clean.new_tensor(2 * level)) for image in noisy.split(1)]
    return noisy, torch.cat(denoised) / 2 + 0.5


def score(network: SmallUNet, clean: Tensor) -> list[Score]:
    scores = []
    for level in NOISE_LEVELS:
        noisy, denoised = _noisy_and_denoised(network, clean, level)
        scores.append(Score(level, _psnr(noisy, clean), _psnr(denoised, clean)))
    return scores


def picture(network: SmallUNet, clean: Tensor) -> bytes:
    """A PNG with three rows: clean, noisy and denoised."""
    clean = clean[:SHOWN_IMAGES]
    rows = [np.hstack(list(to_pixels(x))) for x in (clean, *_noisy_and_denoised(network, clean, SHOWN_LEVEL))]
    zoom = max(1, SHOWN_SIDE // clean.shape[-1])
    content = io.BytesIO()
    Image.fromarray(np.vstack(rows).repeat(zoom, 0).repeat(zoom, 1)).save(content, "PNG")
    return content.getvalue()
