"""Sensor noise."""

import numpy as np
from numpy.random import Generator

from dtape_cli.datasets.corruptions.filters import Floats


def gaussian_noise(x: Floats, level: int, rng: Generator) -> Floats:
    return x + rng.normal(0, (0.04, 0.06, 0.08, 0.09, 0.10)[level], x.shape)


def shot_noise(x: Floats, level: int, rng: Generator) -> Floats:
    photons = (500, 250, 100, 75, 50)[level]
    return np.asarray(rng.poisson(x * photons) / photons)


def impulse_noise(x: Floats, level: int, rng: Generator) -> Floats:
    share = (0.01, 0.02, 0.03, 0.05, 0.07)[level]
    draw = rng.random(x.shape)
    return np.where(draw < share, draw < share / 2, x)


def speckle_noise(x: Floats, level: int, rng: Generator) -> Floats:
    return x * rng.normal(1, (0.06, 0.1, 0.12, 0.16, 0.2)[level], x.shape)
