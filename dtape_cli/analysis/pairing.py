"""Whether two rows differ. Every segment shows the same pictures, so the picture is the unit that is sampled."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

UPPER = 0.975  # of a 95% interval


class Sample(NamedTuple):
    """One cell of a table."""

    mistakes: NDArray[np.int64]  # for each picture, over all of its showings
    showings: int  # segments times seeds
    seeds: int
    spread: float | None  # over those seeds


class Difference(NamedTuple):
    """In points, with its 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def difference(one: Sample, other: Sample) -> Difference:
    """The variance is that of resampling the pictures, in closed form, plus that of each row's mean over its seeds."""
    gaps = one.mistakes * (100 / one.showings) - other.mistakes * (100 / other.showings)
    mean, count = float(gaps.mean()), len(gaps)
    # One more disagreement keeps a handful that all go one way from looking certain (Agresti and Min, 2005).
    spare = (100 / min(one.showings, other.showings)) ** 2
    of_pictures = (count * float(gaps.var()) + spare) / count**2
    of_seeds = [(row.spread**2 / row.seeds, row.seeds - 1) for row in (one, other) if row.spread]
    variance = of_pictures + sum(part for part, _ in of_seeds)
    factor = NormalDist().inv_cdf(UPPER)
    if of_seeds:
        from scipy.special import stdtrit  # slow to import

        freedom = variance**2 / sum(part**2 / own for part, own in of_seeds)  # Satterthwaite's
        factor = float(stdtrit(freedom, UPPER))
    margin = factor * math.sqrt(variance)
    return Difference(mean, mean - margin, mean + margin)
