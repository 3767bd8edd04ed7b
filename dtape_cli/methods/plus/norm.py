"""Normalisation statistics that follow one view of the stream."""

from contextlib import AbstractContextManager
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dtape_cli.allocator import trim_heap
from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import (
    Moments,
    batch_moments,
    batch_norms,
    blend,
    divergence,
    image_moments,
    overriding,
    stored_moments,
)

HALVING_DISTANCE = 1.0  # of a layer from its stored statistics, at which they keep half of their share
WORTH_TRIMMING_FROM = 5_000_000  # values in a batch: over 32 images of 224 pixels


class Mixture(NamedTuple):
    """What a layer's statistics are made of."""

    stored: float  # the least share of the stored statistics
    near: float = 0.0  # their share of the rest, in layers that have stayed near them
    weights: Tensor | None = None  # of the images, if they are not all alike

    @classmethod
    def balanced(cls, logits: Tensor) -> "Mixture":
        """Each predicted class counts alike, and the stored statistics stand in for those that are rare or absent."""
        count, classes = logits.shape
        predicted = logits.argmax(1)
        sizes = (predicted == predicted[:, None]).sum(1)
        weights = 1 / (classes * sizes.clamp_min(max(1, count / (8 * classes))))
        return cls(max(0.0, 1 - float(weights.sum())), weights=weights / weights.sum())

    def of(self, layer: _BatchNorm, x: Tensor) -> Moments:
        stored = stored_moments(layer)
        if self.stored == 1 or x.numel() == layer.num_features:
            return stored
        if self.weights is None or len(self.weights) != len(x):
            now = batch_moments(layer, x)
        else:
            each = image_moments(layer, x)
            mean = self.weights @ each.mean
            now = Moments(mean, self.weights @ (each.variance + (each.mean - mean) ** 2))
        near = self.near / (1 + (divergence(now, stored, layer.eps).mean() / HALVING_DISTANCE) ** 2)
        return blend(now, stored, self.stored + (1 - self.stored) * near)


STORED = Mixture(1.0)


class AdaptiveNorm(nn.Module):
    """Statistics for every BatchNorm layer of a classifier, or of any copy of it."""

    moments: Tensor  # means and variances, with the layers end to end

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        layers = [torch.stack(stored_moments(layer)) for layer in batch_norms(model)]
        self.register_buffer("moments", torch.cat([model.mean.new_empty(2, 0), *layers], 1))

    def _places(self, model: Classifier) -> dict[_BatchNorm, slice]:
        layers = batch_norms(model)
        ends = accumulate(layer.num_features for layer in layers)
        return {layer: slice(end - layer.num_features, end) for layer, end in zip(layers, ends, strict=True)}

    def in_use(self, model: Classifier, mixture: Mixture | None = None) -> AbstractContextManager[None]:
        """With a mixture, the statistics are first fitted to the images that pass, a layer at a time."""
        places = self._places(model)

        def choose(layer: _BatchNorm, features: Tensor) -> Moments:
            if mixture is None:
                return Moments(*self.moments[:, places[layer]])
            moments = mixture.of(layer, features.detach())
            self.moments[:, places[layer]] = torch.stack(moments)
            return moments

        return overriding(places, choose)

    def forward(self, model: Classifier, x: Tensor, mixture: Mixture | None = None) -> Tensor:
        if x.is_cpu and x.numel() >= WORTH_TRIMMING_FROM:
            trim_heap()  # the gaps that one step's several passes leave would add up
        with self.in_use(model, mixture):
            logits: Tensor = model(x)
        return logits

    def pool_with(self, earlier: Tensor, share: float) -> None:
        """`earlier` are the moments that it had before this fit."""
        self.moments.copy_(torch.stack(blend(Moments(*self.moments), Moments(*earlier), share)))

    def store_in(self, model: Classifier) -> None:
        for layer, place in self._places(model).items():
            layer.running_mean, layer.running_var = self.moments[:, place].clone()
