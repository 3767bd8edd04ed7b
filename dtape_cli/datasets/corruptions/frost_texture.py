"""A drawn pane of frost. It stands in for the benchmark's five photographs, which dtape does not ship."""

from functools import cache

import cv2
import numpy as np
from scipy import ndimage

from dtape_cli.datasets.corruptions.filters import Floats

OVERSAMPLING = 4
PIXELS_A_FERN = 110
GLASS, ICE = np.array([0.16, 0.27, 0.36]), np.array([0.93, 0.97, 1.0])


@cache
def frost_texture(side: int) -> Floats:
    """Ferns of ice over a patchy haze, as RGB in [0, 1]."""
    rng = np.random.default_rng(0)
    canvas = np.zeros((side * OVERSAMPLING, side * OVERSAMPLING), np.uint8)

    def needle(start: complex, end: complex, shade: int, width: int) -> None:
        ends = [(round(point.real * OVERSAMPLING), round(point.imag * OVERSAMPLING)) for point in (start, end)]
        cv2.line(canvas, ends[0], ends[1], shade, width)

    for _ in range(side**2 // PIXELS_A_FERN):
        root = complex(*rng.uniform(0, side, 2))
        stem = rng.uniform(5, 22) * np.exp(2j * np.pi * rng.random())
        shade = int(rng.integers(110, 256))
        needle(root, root + stem, shade, 3)
        for along in rng.random(8):
            fork = root + along * stem
            needle(fork, fork + 0.45 * (1 - along) * stem * np.exp(1j * rng.choice([-1, 1]) * np.pi / 3), shade, 2)

    def cloud(sigma: float) -> Floats:
        field = ndimage.gaussian_filter(rng.normal(size=(side, side)), sigma, mode="wrap")
        return np.asarray(field / field.std())

    ferns = cv2.resize(canvas, (side, side), interpolation=cv2.INTER_AREA) / 255
    haze = np.clip(0.48 + 0.17 * cloud(24) + 0.07 * cloud(3) + 0.09 * cloud(0.4), 0, 1)
    cover = haze + (1 - haze) * ferns
    return np.asarray(GLASS + cover[..., None] * (ICE - GLASS))
