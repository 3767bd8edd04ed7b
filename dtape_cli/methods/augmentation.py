"""The methods' augmentations, as batched tensor code on the images' device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.methods import colour
from dtape_cli.methods.draws import generator

COTTA_COLOUR_RANGES = {
    "brightness": (0.6, 1.4),
    "contrast": (0.7, 1.3),
    "saturation": (0.5, 1.5),
    "hue": (-0.06, 0.06),
    "gamma": (0.7, 1.3),
}
CONTRASTIVE_COLOUR_RANGES = {
    "brightness": (0.6, 1.4),
    "contrast": (0.6, 1.4),
    "saturation": (0.6, 1.4),
    "hue": (-0.1, 0.1),
}


class Draw(NamedTuple):
    """One draw of CoTTA's augmentation, which a whole batch shares."""

    colours: list[tuple[str, float]]
    degrees: float
    zoom: float
    shift: tuple[int, int]  # right and down, in pixels
    blur: float
    flip: bool


def _uniform(low: float, high: float) -> float:
    return low + (high - low) * float(torch.rand((), generator=generator()))


def _in_random_order(ranges: dict[str, tuple[float, float]]) -> list[tuple[str, tuple[float, float]]]:
    return [list(ranges.items())[index] for index in torch.randperm(len(ranges), generator=generator()).tolist()]


def draw_augmentation(side: int) -> Draw:
    colours = [(name, _uniform(*bounds)) for name, bounds in _in_random_order(COTTA_COLOUR_RANGES)]
    shift = (round(_uniform(-side / 8, side / 8)), round(_uniform(-side / 8, side / 8)))
    return Draw(colours, _uniform(-15, 15), _uniform(0.9, 1.1), shift, _uniform(0.001, 0.5), _uniform(0, 1) < 0.5)


def _warp(x: Tensor, draw: Draw, margin: int, padding: str) -> Tensor:
    """Pad, rotate, zoom, shift, crop and flip as one resampling, which computes only the pixels that are kept."""
    side = x.shape[-1]
    steps = torch.arange(-margin, side + margin, device=x.device) - (side - 1) / 2
    right, down = (-steps if draw.flip else steps) - draw.shift[0], steps[:, None] - draw.shift[1]
    cos, sin = (f(math.radians(draw.degrees)) * 2 / (draw.zoom * (side - 1)) for f in (math.cos, math.sin))
    grid = torch.stack([cos * right + sin * down, cos * down - sin * right], dim=2)
    if padding == "border":  # which MPS lacks before torch 2.13
        grid, padding = grid.clamp(-1, 1), "zeros"
    # The images share the grid, so they go in as the channels of a few; the CPU splits its work by those.
    groups = math.gcd(len(x), 8) if x.device.type == "cpu" else len(x)
    planes = x.reshape(groups, -1, side, side)
    warped = F.grid_sample(planes, grid.expand(groups, -1, -1, -1), padding_mode=padding, align_corners=True)
    return warped.view(*x.shape[:2], *warped.shape[2:])


def _blur_matrix(side: int, sigma: Tensor, margin: int = 0) -> Tensor:
    """A Gaussian along one axis, from `side` pixels and a margin to `side` pixels."""
    positions = torch.arange(-margin, side + margin, device=sigma.device)
    exponents = -((positions - positions[margin : margin + side, None]) ** 2) / (2 * sigma**2)
    return exponents.masked_fill(exponents < -20, -math.inf).softmax(-1)  # denormal weights would stall a CPU


def apply_augmentation(x: Tensor, draw: Draw, plain: bool = False) -> Tensor:
    """All but the final noise. `plain` is ROID's variant: mirrored borders and no blur."""
    x = x.contiguous()
    for name, amount in draw.colours:
        x = colour.ADJUSTMENTS[name](x, amount)
    if plain:
        return _warp(x, draw, 0, "reflection")
    matrix = _blur_matrix(x.shape[-1], torch.full((), draw.blur, device=x.device), margin=2)
    return matrix @ (_warp(x, draw, 2, "border") @ matrix.T)


def augment(x: Tensor, plain: bool = False) -> Tensor:
    """CoTTA's augmentation (Wang et al., 2022), scaled to the image's size."""
    x = apply_augmentation(x, draw_augmentation(x.shape[-1]), plain)
    if plain:
        return x
    noise = torch.empty_like(x).normal_(generator=generator(x.device))
    return x.add_(noise, alpha=0.005).clamp_(0, 1)


def _each(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    return torch.empty(len(x), 1, 1, 1, device=x.device).uniform_(low, high, generator=generator(x.device))


def flip_some(x: Tensor) -> Tensor:
    return torch.where(_each(x) < 0.5, x.flip(3), x)


def contrastive_view(x: Tensor) -> Tensor:
    """AdaContrast's strong view, drawn for each image: colour jitter, greyscale, blur and flip."""
    jittered = x
    for name, bounds in _in_random_order(CONTRASTIVE_COLOUR_RANGES):
        jittered = colour.ADJUSTMENTS[name](jittered, _each(x, *bounds))
    x = torch.where(_each(x) < 0.8, jittered, x)
    x = torch.where(_each(x) < 0.2, colour.grey(x), x)
    matrix = _blur_matrix(x.shape[-1], _each(x, 0.1, 2))
    return flip_some(torch.where(_each(x) < 0.5, matrix @ x @ matrix.mT, x))
