"""Sensor noise."""

import numpy as np
from numpy.random import Generator

from dtape_cli.datasets.corruptions.filters import Floats
from dtape_cli.datasets.corruptions.levels import Level


def gaussian_noise(x: Floats, level: Level, rng: Generator) -> Floats:
    return x + rng.normal(0, level.pick((0.04, 0.06, 0.08, 0.09, 0.10), (0.08, 0.12, 0.18, 0.26, 0.38)), x.shape)


def shot_noise(x: Floats, level: Level, rng: Generator) -> Floats:
    photons = level.pick((500, 250, 100, 75, 50), (60, 25, 12, 5, 3))
    return np.asarray(rng.poisson(x * photons) / photons)


def impulse_noise(x: Floats, level: Level, rng: Generator) -> Floats:
    share = level.pick((0.01, 0.02, 0.03, 0.05, 0.07), (0.03, 0.06, 0.09, 0.17, 0.27))
    draw = rng.random(x.shape)
    return np.where(draw < share, draw < share / 2, x)


def speckle_noise(x: Floats, level: Level, rng: Generator) -> Floats:
    return x * rng.normal(1, level.pick((0.06, 0.1, 0.12, 0.16, 0.2), (0.15, 0.2, 0.35, 0.45, 0.6)), x.shape)
