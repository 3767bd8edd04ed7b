"""Blurs."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from dtape_cli.datasets.corruptions.filters import Floats, gaussian, mean_of_zooms, streak, truncate


def defocus_blur(x: Floats, level: int, rng: Generator) -> Floats:
    radius, sigma = ((0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1))[level]
    disk = np.hypot(*np.mgrid[-2:3, -2:3]) <= radius
    kernel = ndimage.gaussian_filter(disk / disk.sum(), sigma, radius=1)
    return np.asarray(ndimage.correlate(x, kernel[None, :, :, None], mode="mirror"))


def glass_blur(x: Floats, level: int, rng: Generator) -> Floats:
    sigma, passes = ((0.05, 1), (0.25, 1), (0.4, 1), (0.25, 2), (0.4, 2))[level]
    pixels = truncate(gaussian(x, sigma))
    image, row, column = np.ogrid[: len(x), : x.shape[1], : x.shape[2]]
    for _ in range(passes):
        # The benchmark's scan copies from pixels that it has not reached yet, so a pass is one gather.
        up, left = rng.integers(0, 2, (2, *x.shape[:3])) * ((row > 1) & (column > 1))
        pixels = pixels[image, row - up, column - left]
    return gaussian(pixels / 255, sigma)


def motion_blur(x: Floats, level: int, rng: Generator) -> Floats:
    radius, sigma = ((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5))[level]
    return streak(x, radius, sigma, rng.uniform(-45, 45, len(x)))


def zoom_blur(x: Floats, level: int, rng: Generator) -> Floats:
    count = (7, 12, 16, 21, 26)[level]
    return mean_of_zooms(x, [1.0, *np.arange(1, 2, 0.01)[:count].tolist()])


def gaussian_blur(x: Floats, level: int, rng: Generator) -> Floats:
    return gaussian(x, (0.4, 0.6, 0.7, 0.8, 1)[level])
