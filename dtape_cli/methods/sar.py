"""SAR (Niu et al., 2023): sharpness-aware entropy minimisation on reliable images, which starts afresh on collapse."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import lower_normalisation_parameters, use_batch_statistics
from dtape_cli.methods.base import Method
from dtape_cli.methods.losses import entropy
from dtape_cli.methods.published import Benchmark, Published, is_transformer
from dtape_cli.methods.ranges import Amount, Share
from dtape_cli.methods.updates import follow, sgd

TREND_MOMENTUM = 0.9


def _mean_of(values: Tensor, kept: Tensor) -> Tensor:
    """Zero for none, so that the optimiser's momentum still carries on."""
    return values[kept].sum() / kept.sum().clamp_min(1)


class Sar(Method):
    published: ClassVar[Published] = {Benchmark.IMAGENET_C: {"lr": 2.5e-4}}
    state = ("model", "optimiser", "trend")

    def __init__(
        self,
        model: Classifier,
        lr: Amount = 1e-3,
        margin: Share = 0.4,  # of the greatest entropy; reliable images have less
        radius: Amount = 0.05,  # of the step uphill
        recovery: Amount = 0.2,  # a recent loss under this is taken for collapse
    ) -> None:
        super().__init__(model)
        use_batch_statistics(model)
        self.trained = lower_normalisation_parameters(model.net)
        self.optimiser = sgd(self.trained, lr, nesterov=False)
        self.source = [parameter.detach().clone() for parameter in self.trained]
        self.trend: float | None = None
        self.margin = margin * math.log(model.classes)
        self.radius, self.recovery = radius, recovery

    @classmethod
    def defaults_for(cls, model: Classifier) -> dict[str, Any]:
        return {} if is_transformer(model) else super().defaults_for(model)

    @torch.no_grad()
    def _climb(self) -> None:
        """Along the gradient, to the highest loss within the radius."""
        gradients = {parameter: parameter.grad for parameter in self.trained if parameter.grad is not None}
        length = torch.nn.utils.get_total_norm(gradients.values())
        for parameter, gradient in gradients.items():
            parameter.add_(gradient * (self.radius / (length + 1e-12)))
        self.optimiser.zero_grad()

    def _recover_on_collapse(self, loss: float) -> None:
        """The optimiser keeps its momentum, as it does in mariodoebler/test-time-adaptation."""
        self.trend = loss if self.trend is None else TREND_MOMENTUM * self.trend + (1 - TREND_MOMENTUM) * loss
        if self.trend < self.recovery:
            follow(self.trained, self.source, 0.0)
            self.trend = None

    def _learn(self, x: Tensor, entropies: Tensor) -> None:
        kept = entropies < self.margin
        _mean_of(entropies, kept).backward()
        before = [parameter.detach().clone() for parameter in self.trained]
        self._climb()

        entropies = entropy(self.model(x))
        kept = kept & (entropies < self.margin)
        loss = _mean_of(entropies, kept)
        loss.backward()
        follow(self.trained, before, 0.0)
        self.optimiser.step()
        self.optimiser.zero_grad()
        if kept.any():
            self._recover_on_collapse(loss.item())

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        logits: Tensor = self.model(x)
        if self.is_learning:
            self._learn(x, entropy(logits))
        return logits
