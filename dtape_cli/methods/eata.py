"""EATA (Niu et al., 2022): TENT on reliable and novel images, held near the source by its Fisher information.

Without clean images it has no such hold, and is that paper's ETA.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import normalisation_parameters, use_batch_statistics
from dtape_cli.methods.base import Method
from dtape_cli.methods.clean import CleanImages
from dtape_cli.methods.losses import entropy
from dtape_cli.methods.published import SLOW_SGD, Benchmark, Published
from dtape_cli.methods.ranges import Amount, Share
from dtape_cli.methods.updates import OptimiserName, make_optimiser, take_step

FISHER_IMAGES = 2000
TREND_MOMENTUM = 0.9


@torch.enable_grad()
def fisher_information(model: Classifier, parameters: Sequence[Tensor], clean: CleanImages) -> list[Tensor]:
    """The mean square of a batch's gradient, with the model's predictions as labels."""
    batches = clean.batches(FISHER_IMAGES)
    means = [torch.zeros_like(parameter) for parameter in parameters]
    for rows in batches:
        logits = model(clean.read(rows))
        F.cross_entropy(logits, logits.argmax(1)).backward()
        for mean, parameter in zip(means, parameters, strict=True):
            if parameter.grad is not None:
                mean += parameter.grad.square() / len(batches)
        model.zero_grad()
    return means


class Eata(Method):
    published: ClassVar[Published] = {
        Benchmark.CIFAR100_C: {"similarity": 0.1},
        Benchmark.IMAGENET_C: SLOW_SGD | {"similarity": 0.05, "fisher_weight": 2000.0},
    }
    state = ("model", "optimiser", "trend", "fisher")

    def __init__(
        self,
        model: Classifier,
        clean: CleanImages | None,
        lr: Amount = 1e-3,
        margin: Share = 0.4,  # of the greatest entropy; reliable images have less
        similarity: Share = 0.4,  # to the recent predictions; novel images have less
        fisher_weight: Amount = 1.0,
        optimiser: OptimiserName = "adam",
    ) -> None:
        super().__init__(model)
        use_batch_statistics(model)
        self.trained = normalisation_parameters(model)
        self.optimiser = make_optimiser(optimiser, self.trained, lr)
        self.source = [parameter.detach().clone() for parameter in self.trained]
        self.fisher = fisher_information(model, self.trained, clean) if clean else []
        self.trend: Tensor | None = None
        self.margin = margin * math.log(model.classes)
        self.similarity, self.fisher_weight = similarity, fisher_weight

    def _forgetting(self) -> Tensor | float:
        weights = zip(self.fisher, self.trained, self.source, strict=False)
        return sum((fisher * (now - source).square()).sum() for fisher, now, source in weights)

    def _learn(self, logits: Tensor) -> None:
        entropies, probabilities = entropy(logits), logits.detach().softmax(1)
        kept = entropies < self.margin
        if self.trend is not None:
            kept &= F.cosine_similarity(self.trend[None], probabilities) < self.similarity
        if not kept.any():
            return
        newest = probabilities[kept].mean(0)
        self.trend = newest if self.trend is None else newest.lerp(self.trend, TREND_MOMENTUM)
        weights = (self.margin - entropies.detach()).exp()
        loss = (weights * entropies)[kept].mean()
        take_step(self.optimiser, loss + self.fisher_weight * self._forgetting())

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        logits: Tensor = self.model(x)
        if self.is_learning:
            self._learn(logits)
        return logits
