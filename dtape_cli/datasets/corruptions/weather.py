"""Snow, frost, fog and spatter."""

import cv2
import numpy as np
from numpy.random import Generator

from dtape_cli.datasets.corruptions.filters import Floats, gaussian, mean_of_zooms, streak, truncate
from dtape_cli.datasets.corruptions.frost_texture import frost_texture
from dtape_cli.datasets.corruptions.levels import Level
from dtape_cli.datasets.pixels import LUMA, Pixels

WATER, MUD = np.array([175, 238, 238]) / 255, np.array([63, 42, 20]) / 255
LARGE_FROST_CONTRAST = 0.65  # at which ResNet-50 errs about as often as under the photographs of frost


def snow(x: Floats, level: Level, rng: Generator) -> Floats:
    mean, spread, zoom, threshold, radius, sigma, kept = level.pick(
        (
            (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
            (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
            (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
            (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
            (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
        ),
        (
            (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
            (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
            (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
            (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
            (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
        ),
    )
    flakes = mean_of_zooms(rng.normal(mean, spread, (*x.shape[:3], 1)), [zoom])
    flakes = streak(truncate(flakes * (flakes >= threshold)) / 255, radius, sigma, rng.uniform(-135, -45, len(x)))
    whitened = np.maximum(x, 1.5 * (x @ LUMA)[..., None] + 0.5)
    return np.asarray(kept * x + (1 - kept) * whitened + flakes + flakes[:, ::-1, ::-1])


def frost(x: Floats, level: Level, rng: Generator) -> Floats:
    kept, added = level.pick(
        ((1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45)),
        ((1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)),
    )
    side = x.shape[1]
    pane = frost_texture(side + 352)
    corners = rng.integers(0, len(pane) - side, (len(x), 2))
    panes = np.stack([pane[top : top + side, left : left + side] for top, left in corners])
    if level.is_large:
        colour = panes.mean((1, 2), keepdims=True)
        panes = colour + LARGE_FROST_CONTRAST * (panes - colour)
    return np.asarray(kept * x + added * panes)


def _plasma(count: int, side: int, decay: float, rng: Generator) -> Floats:
    """Diamond-square height maps that wrap around, scaled to [0, 1]."""
    heights, roughness = np.zeros((count, 1, 1)), 100.0
    while (coarse := heights.shape[1]) < side:
        centre_noise, top_noise, left_noise = roughness * rng.uniform(-roughness, roughness, (3, *heights.shape))
        along, down = heights + np.roll(heights, -1, 2), heights + np.roll(heights, -1, 1)
        centres = (along + np.roll(along, -1, 1)) / 4 + centre_noise
        finer = np.empty((count, 2 * coarse, 2 * coarse))
        finer[:, ::2, ::2], finer[:, 1::2, 1::2] = heights, centres
        finer[:, ::2, 1::2] = (along + centres + np.roll(centres, 1, 1)) / 4 + top_noise
        finer[:, 1::2, ::2] = (down + centres + np.roll(centres, 1, 2)) / 4 + left_noise
        heights, roughness = finer, roughness / decay
    heights = heights - heights.min((1, 2), keepdims=True)
    return np.asarray(heights / heights.max((1, 2), keepdims=True))[:, :side, :side, None]


def fog(x: Floats, level: Level, rng: Generator) -> Floats:
    density, decay = level.pick(
        ((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)), ((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4))
    )
    peak = x.max((1, 2, 3), keepdims=True)
    return np.asarray((x + density * _plasma(len(x), x.shape[1], decay, rng)) * peak / (peak + density))


def _water_drops(liquid: Pixels) -> Floats:
    """Shade the drops as if lit from one corner; the brightest point is 1."""
    to_edge = cv2.distanceTransform(255 - cv2.Canny(liquid, 50, 150), cv2.DIST_L2, 5)
    relief = cv2.equalizeHist(cv2.blur(np.minimum(to_edge, 20), (3, 3)).astype(np.uint8))
    lit = cv2.filter2D(relief, cv2.CV_8U, np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], np.float32))
    drops = liquid * cv2.blur(lit, (3, 3)).astype(np.float64)
    return np.asarray(drops / max(drops.max(), 1))


def spatter(x: Floats, level: Level, rng: Generator) -> Floats:
    mean, spread, sigma, threshold, strength, is_mud = level.pick(
        (
            (0.62, 0.1, 0.7, 0.7, 0.5, False),
            (0.65, 0.1, 0.8, 0.7, 0.5, False),
            (0.65, 0.3, 1, 0.69, 0.5, False),
            (0.65, 0.1, 0.7, 0.69, 0.6, True),
            (0.65, 0.1, 0.5, 0.68, 0.6, True),
        ),
        (
            (0.65, 0.3, 4, 0.69, 0.6, False),
            (0.65, 0.3, 3, 0.68, 0.6, False),
            (0.65, 0.3, 2, 0.68, 0.5, False),
            (0.65, 0.3, 1, 0.65, 1.5, True),
            (0.67, 0.4, 1, 0.65, 1.5, True),
        ),
    )
    liquid = gaussian(rng.normal(mean, spread, x.shape[:3]), sigma)
    wet = liquid >= threshold
    if is_mud:
        cover = gaussian(wet.astype(np.float64), strength)[..., None]
        return np.asarray(x + cover * (cover >= 0.8) * (MUD - x))
    return np.asarray(x + strength * np.stack([_water_drops(one) for one in truncate(liquid * wet)])[..., None] * WATER)
