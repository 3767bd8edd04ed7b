"""DeYO (Lee et al., 2024): entropy minimisation on the images whose prediction rests on their shapes."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import blending_with_source, lower_normalisation_parameters, use_batch_statistics
from dtape_cli.methods.base import Method
from dtape_cli.methods.draws import generator
from dtape_cli.methods.losses import entropy
from dtape_cli.methods.published import SLOW_SGD, Benchmark, Published
from dtape_cli.methods.ranges import Amount, PositiveCount, Share
from dtape_cli.methods.updates import OptimiserName, make_optimiser, take_step

UNIT_WEIGHT_AT = 0.4  # of the greatest entropy, as in EATA


def shuffle_patches(x: Tensor, across: int) -> Tensor:
    """Each image in an order of its own."""
    side = max(1, x.shape[-1] // across)
    fitted = F.interpolate(x, side * across, mode="bilinear", antialias=True)
    patches = F.unfold(fitted, side, stride=side)
    order = torch.rand(len(x), 1, across**2, generator=generator()).argsort(2).to(x.device)
    shuffled = F.fold(patches.take_along_dim(order, 2), side * across, side, stride=side)
    return F.interpolate(shuffled, x.shape[-1], mode="bilinear")


class Deyo(Method):
    published: ClassVar[Published] = {Benchmark.IMAGENET_C: SLOW_SGD}
    state = ("model", "optimiser")

    def __init__(
        self,
        model: Classifier,
        lr: Amount = 1e-3,
        margin: Share = 0.5,  # of the greatest entropy; reliable images have less
        plpd: Share = 0.2,  # how far shuffling must lower the predicted class's probability
        patches: PositiveCount = 4,  # a side
        optimiser: OptimiserName = "adam",
    ) -> None:
        super().__init__(model)
        use_batch_statistics(model)
        self.optimiser = make_optimiser(optimiser, lower_normalisation_parameters(model.net), lr)
        self.greatest_entropy = math.log(model.classes)
        self.margin, self.plpd, self.patches = margin, plpd, patches

    @torch.no_grad()
    def _pseudo_label_difference(self, x: Tensor, logits: Tensor) -> Tensor:
        confidences, predicted = logits.softmax(1).max(1, keepdim=True)
        with blending_with_source(self.model, 0.0, len(x)):  # there may be just one image
            shapeless: Tensor = self.model(shuffle_patches(x, self.patches)).softmax(1)
        return (confidences - shapeless.gather(1, predicted)).squeeze(1)

    def _learn(self, x: Tensor, logits: Tensor) -> None:
        entropies = entropy(logits)
        is_reliable = entropies < self.margin * self.greatest_entropy
        if not is_reliable.any():
            return
        entropies = entropies[is_reliable]
        differences = self._pseudo_label_difference(x[is_reliable], logits[is_reliable])
        kept = differences > self.plpd
        if kept.any():
            weights = (UNIT_WEIGHT_AT * self.greatest_entropy - entropies.detach()).exp() + differences.exp()
            take_step(self.optimiser, (weights * entropies)[kept].mean())

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        logits: Tensor = self.model(x)
        if self.is_learning:
            self._learn(x, logits)
        return logits
