"""Blurs."""

import cv2
import numpy as np
from numpy.random import Generator
from scipy import ndimage

from dtape_cli.datasets.corruptions.filters import Floats, gaussian, mean_of_zooms, streak, truncate
from dtape_cli.datasets.corruptions.levels import Level
from dtape_cli.datasets.pixels import Pixels


def defocus_blur(x: Floats, level: Level, rng: Generator) -> Floats:
    radius, sigma = level.pick(
        ((0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)), ((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))
    )
    reach = 2 if radius < 2 else max(8, int(radius))
    disk = np.hypot(*np.mgrid[-reach : reach + 1, -reach : reach + 1]) <= radius
    kernel = ndimage.gaussian_filter(disk / disk.sum(), sigma, mode="mirror", radius=1 if radius <= 8 else 2)
    if level.is_large:  # OpenCV filters by FFT
        return np.stack([cv2.filter2D(image, -1, kernel) for image in x])
    return np.asarray(ndimage.correlate(x, kernel[None, :, :, None], mode="mirror"))


def _jitter(pixels: Pixels, reach: int, rng: Generator) -> Pixels:
    """The benchmark scans from the bottom right, and each pixel copies a neighbour, which it may have changed."""
    count, side = pixels.shape[:2]
    row, column = np.ogrid[:side, :side]
    is_scanned = (row > reach) & (column > reach) & (row <= side - reach) & (column <= side - reach)
    up, left = rng.integers(1 - reach, reach + 1, (2, count, side, side)) * is_scanned
    own = np.arange(count * side * side)
    copied = own - (up * side + left).ravel()
    last = np.maximum(own, copied)  # follow each chain of changed pixels to its end
    while not np.array_equal(further := last[last], last):
        last = further
    return np.asarray(pixels.reshape(-1, 3)[copied[last]].reshape(pixels.shape))


def glass_blur(x: Floats, level: Level, rng: Generator) -> Floats:
    sigma, reach, passes = level.pick(
        ((0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)),
        ((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)),
    )
    pixels = truncate(gaussian(x, sigma))
    for _ in range(passes):
        pixels = _jitter(pixels, reach, rng)
    return gaussian(pixels / 255, sigma)


def motion_blur(x: Floats, level: Level, rng: Generator) -> Floats:
    radius, sigma = level.pick(
        ((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)), ((10, 3), (15, 5), (15, 8), (15, 12), (20, 15))
    )
    return streak(x, radius, sigma, rng.uniform(-45, 45, len(x)))


def zoom_blur(x: Floats, level: Level, rng: Generator) -> Floats:
    count = level.pick((7, 12, 16, 21, 26), (12, 16, 11, 13, 11))
    step = level.pick((0.01,) * 5, (0.01, 0.01, 0.02, 0.02, 0.03))
    return mean_of_zooms(x, [1.0, *np.arange(1, 2, step)[:count].tolist()])


def gaussian_blur(x: Floats, level: Level, rng: Generator) -> Floats:
    return gaussian(x, level.pick((0.4, 0.6, 0.7, 0.8, 1), (1, 2, 3, 4, 6)))
