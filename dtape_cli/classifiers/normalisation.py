"""Noticing a model that lacks its normalisation, from what its first BatchNorm layer remembers of its training."""

from collections.abc import Sequence
from copy import copy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from dtape_cli import assets
from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.preprocessing import IMAGENET_MEAN, IMAGENET_STD, as_option
from dtape_cli.classifiers.statistics import batch_moments, batch_norms, divergence, overriding, stored_moments
from dtape_cli.datasets.class_names import IMAGENET_CLASSES
from dtape_cli.devices import to_tensor
from dtape_cli.errors import UserError

Normalisation = tuple[Sequence[float], Sequence[float]]

USUAL: tuple[Normalisation, ...] = (
    ((0,), (1,)),
    (IMAGENET_MEAN, IMAGENET_STD),
    ((0.5,), (0.5,)),
    ((0.1307,), (0.3081,)),  # MNIST
    ((0,), (1 / 255,)),
)
PLAINLY_BETTER = 3
IMAGES = 16


class _Measured(BaseException):
    """Ends a forward pass at its first BatchNorm layer."""


def _first_distance(model: Classifier, x: Tensor) -> float:
    """Infinite where no trained BatchNorm layer runs."""

    def measure(layer: _BatchNorm, features: Tensor) -> None:
        stored = stored_moments(layer)
        if stored.mean.any():
            raise _Measured(float(divergence(batch_moments(layer, features), stored, layer.eps).mean()))

    try:
        with overriding(batch_norms(model), measure):
            model(x)
    except _Measured as measured:
        return float(measured.args[0])
    return float("inf")


def _normalised(model: Classifier, normalisation: Normalisation) -> Classifier:
    other = copy(model)
    other._buffers = dict(model._buffers)
    other.normalise_by(*normalisation)
    return other


def _fitting(model: Classifier, images: Tensor) -> Normalisation | None:
    """Judged on ordinary photographs, since the user's may have drifted. Theirs can clear it, or pick among fits."""
    with np.load(assets.SAMPLE) as archive:
        sample = to_tensor(archive["images"][: 3 * IMAGES : 3], images.device)
    sample = F.interpolate(sample, images.shape[-1], mode="bilinear")
    most = _first_distance(model, sample) / PLAINLY_BETTER
    most_on_own = _first_distance(model, images)
    fits = {}
    for usual in USUAL:
        other = _normalised(model, usual)
        on_sample = _first_distance(other, sample)
        if on_sample < most and (on_own := _first_distance(other, images)) < most_on_own:
            fits[usual] = on_sample + on_own
    return min(fits, key=fits.__getitem__, default=None)


@torch.no_grad()
def require_normalisation(model: Classifier, images: Tensor) -> None:
    if batch_norms(model):
        fitting = _fitting(model, images[:: -(-len(images) // IMAGES)])
    else:
        is_torchvisions = type(model.net).__module__.startswith("torchvision.models")
        is_bare = is_torchvisions and model.classes == IMAGENET_CLASSES and not model.normalises
        fitting = (IMAGENET_MEAN, IMAGENET_STD) if is_bare else None
    if fitting:
        used = f"`mean=[{as_option(model.mean.flatten())}]`, `std=[{as_option(model.std.flatten())}]`"
        better = f"`mean=[{as_option(fitting[0])}]`, `std=[{as_option(fitting[1])}]`"
        raise UserError(
            f"The classifier was trained with another normalisation than it would get. Give the one from its "
            f"training; of the usual ones, {better} fits. "
            f"To run it as it is, give {used}."
        )
