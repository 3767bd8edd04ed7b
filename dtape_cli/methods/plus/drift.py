"""Telling drift from an unusual mix of classes, by what BatchNorm remembers of the source."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import (
    Moments,
    batch_moments,
    batch_norms,
    divergence,
    image_moments,
    overriding,
    stored_moments,
)

LEAST_DRIFT = 0.012  # in the first layer, as a divergence
MOST_ENERGY = 2.3  # one of two classes can have twice the source's second moment, and no more
MOST_ENERGY_OF_MANY = 3.5  # deep layers single out one class of many more sharply


@dataclass
class Reading:
    """One pass of the frozen model."""

    logits: Tensor
    distance: float = 0.0  # from the stored statistics, as the mean divergence over the layers
    unexplained: float = 0.0  # in the first layer: what no mix of the predicted classes accounts for
    is_extreme: bool = False  # beyond what any class of the source could give

    @property
    def has_drifted(self) -> bool:
        return self.unexplained > LEAST_DRIFT or self.is_extreme


def _distance_from_source(means: Tensor, energies: Tensor) -> float:
    """Of moments in the source's units."""
    variances = (energies - means**2).clamp_min(1e-4)
    return float(divergence(Moments(means, variances), Moments(torch.zeros_like(means), torch.ones_like(means))).mean())


def _unexplained(means: Tensor, energies: Tensor, predicted: Tensor) -> float:
    """The distance that is left under the best mix of the predicted classes, less the sampling noise."""
    from scipy.optimize import nnls  # slow to import, and some classifiers never need it

    members = F.one_hot(predicted.unique(return_inverse=True)[1]).T.float()
    members /= members.sum(1, keepdim=True)
    # The least squares of the divergence's expansion, with a heavy row that makes the shares add up to 1.
    offsets = torch.cat([members @ means, (members @ energies - 1) / 2**0.5], 1).T.cpu().numpy()
    heavy = 100 * len(offsets) ** 0.5
    found = nnls(np.vstack([offsets, np.full(len(members), heavy)]), np.append(np.zeros(len(offsets)), heavy))[0]
    weights = means.new_tensor(found / found.sum()) @ members
    remixed = _distance_from_source(weights @ means, weights @ energies)
    as_it_is = _distance_from_source(means.mean(0), energies.mean(0))
    spread = means.var(0, correction=0) + energies.var(0, correction=0) / (2 * energies.mean(0).square() + 1e-6)
    return min(remixed, as_it_is) - float(spread.mean()) / len(means)


def read(frozen: Classifier, x: Tensor) -> Reading:
    first: list[Tensor] = []
    distances: list[Tensor] = []
    energies: list[Tensor] = []

    def measure(layer: _BatchNorm, features: Tensor) -> None:
        stored = stored_moments(layer)

        def standardised(moments: Moments) -> tuple[Tensor, Tensor]:
            offset = (moments.mean - stored.mean) / (stored.variance + layer.eps).sqrt()
            return offset, offset**2 + (moments.variance + layer.eps) / (stored.variance + layer.eps)

        if not first:
            first.extend(part[: len(x)] for part in standardised(image_moments(layer, features)))
        now = batch_moments(layer, features)
        distances.append(divergence(now, stored, layer.eps).mean())
        energies.append(standardised(now)[1].quantile(0.9))

    with overriding(batch_norms(frozen), measure):
        logits = frozen(x)
    if not first or len(first[0]) != len(x) or not logits.isfinite().all():
        return Reading(logits)
    unexplained = _unexplained(first[0], first[1], logits.argmax(1))
    most_energy = MOST_ENERGY if frozen.classes == 2 else MOST_ENERGY_OF_MANY
    has_excess = float(first[1].mean(0).max()) > MOST_ENERGY or float(torch.stack(energies).max()) > most_energy
    return Reading(logits, float(torch.stack(distances).mean()), unexplained, has_excess)
