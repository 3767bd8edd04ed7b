"""ROID (Marsden et al., 2024): weighted self-training of the normalisation layers, held near the source."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import normalisation_parameters, use_batch_statistics
from dtape_cli.methods.augmentation import augment
from dtape_cli.methods.base import Method
from dtape_cli.methods.losses import entropy, symmetric_cross_entropy
from dtape_cli.methods.published import SLOW_SGD, Benchmark, Published
from dtape_cli.methods.ranges import Amount, PositiveAmount, Share
from dtape_cli.methods.updates import OptimiserName, follow, make_optimiser, take_step


def _to_unit_range(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp_min(1e-12)


def soft_likelihood_ratio(logits: Tensor) -> Tensor:
    capped = logits.softmax(1).clamp_max(0.99)
    return -(capped * (capped / (1 - capped) + 1e-5).log()).sum(1)


class Roid(Method):
    published: ClassVar[Published] = {Benchmark.IMAGENET_C: SLOW_SGD}
    passes_kept = 1.3
    state = ("model", "optimiser", "trend")

    def __init__(
        self,
        model: Classifier,
        lr: Amount = 1e-3,
        momentum: Share = 0.99,  # of the weights, against the pull of the source
        trend_momentum: Share = 0.9,
        temperature: PositiveAmount = 1 / 3,
        optimiser: OptimiserName = "adam",
    ) -> None:
        super().__init__(model)
        use_batch_statistics(model)
        self.optimiser = make_optimiser(optimiser, normalisation_parameters(model), lr)
        self.source = [parameter.detach().clone() for parameter in normalisation_parameters(model)]
        self.trend = torch.full((model.classes,), 1 / model.classes, device=model.mean.device)
        self.momentum, self.trend_momentum, self.temperature = momentum, trend_momentum, temperature

    def _learn(self, x: Tensor, logits: Tensor, probabilities: Tensor) -> None:
        """Most from images that are certain, and unlike what has recently been predicted."""
        diversity = _to_unit_range(1 - F.cosine_similarity(self.trend[None], probabilities))
        weights = (diversity * _to_unit_range(-entropy(logits.detach())) / self.temperature).exp()
        kept = diversity >= diversity.mean()
        self.trend = probabilities.mean(0).lerp(self.trend, self.trend_momentum)

        losses = soft_likelihood_ratio(logits[kept])
        if len(losses) > 1:  # one image has no batch statistics
            losses = losses + symmetric_cross_entropy(logits[kept], self.model(augment(x[kept], plain=True)))
        take_step(self.optimiser, (weights[kept] * losses).sum() / len(x))
        follow(normalisation_parameters(self.model), self.source, self.momentum)

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        logits: Tensor = self.model(x)
        probabilities = logits.detach().softmax(1)
        if self.is_learning:
            self._learn(x, logits, probabilities)
        prior = probabilities.mean(0)
        smoothing = max(1 / len(x), 1 / len(prior)) / prior.max()
        corrected = (prior + smoothing) / (1 + smoothing * len(prior))
        return logits * corrected * len(prior)  # the last factor changes no prediction, and keeps confidences in scale
