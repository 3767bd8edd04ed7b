"""Filters that several corruptions share."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import ndimage

from dtape_cli.datasets.pixels import Pixels

Floats = NDArray[np.floating[Any]]


def truncate(x: Floats) -> Pixels:
    """The benchmark truncates to 8 bits. The margin keeps float error from costing an untouched pixel a level."""
    return (np.clip(x, 0, 1) * 255 + 1e-4).astype(np.uint8)


def gaussian(x: Floats, sigma: float, mode: str = "nearest", cut: float = 4) -> Floats:
    smooth: Floats = ndimage.gaussian_filter(x, sigma, mode=mode, truncate=cut, axes=(1, 2))
    return smooth


def streak(x: Floats, radius: int, sigma: float, degrees: Floats) -> Floats:
    """A one-sided Gaussian smear, at its own angle for each image."""
    reach = min(2 * radius, math.ceil(4 * sigma))  # further taps weigh under a tenth of a grey level
    weights = np.exp(-(np.arange(reach + 1) ** 2) / (2 * sigma**2))
    padded = np.pad(x.astype(np.float32), ((0, 0), (reach, reach), (reach, reach), (0, 0)), mode="edge")
    shifts = np.moveaxis(sliding_window_view(padded, x.shape[1:3], axis=(1, 2)), 3, -1)
    direction = np.stack([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    total = np.zeros(x.shape, np.float32)
    for tap, weight in enumerate(weights / weights.sum()):
        down, right = np.ceil(tap * direction - 0.5).astype(int) + reach
        total += float(weight) * shifts[np.arange(len(x)), down, right]
    return np.round(total * 255) / 255


@cache
def _zoom_matrix(side: int, factor: float) -> Floats:
    kept = math.ceil(side / factor)
    crop = np.eye(side)[(side - kept) // 2 :][:kept]
    enlarged: Floats = ndimage.zoom(crop, (factor, 1), order=1, mode="nearest")
    return enlarged[(len(enlarged) - side) // 2 :][:side].astype(np.float32)


def mean_of_zooms(x: Floats, factors: list[float]) -> Floats:
    """Zoom about the centre. It is linear and separable, so one small matrix serves both axes."""
    planes = np.ascontiguousarray(np.moveaxis(x, 3, 1), np.float32)
    matrices = [_zoom_matrix(x.shape[1], factor) for factor in factors]
    total = sum(matrix @ planes @ matrix.T.copy() for matrix in matrices)
    return np.moveaxis(np.asarray(total / len(factors)), 1, 3)
