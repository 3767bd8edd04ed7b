"""TENT (Wang et al., 2021): minimise entropy through the normalisation layers' scales and shifts."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import normalisation_parameters, use_batch_statistics
from dtape_cli.methods.base import Method
from dtape_cli.methods.losses import entropy
from dtape_cli.methods.published import SLOW_SGD, Benchmark, Published
from dtape_cli.methods.ranges import Amount
from dtape_cli.methods.updates import OptimiserName, make_optimiser, take_step


class Tent(Method):
    published: ClassVar[Published] = {Benchmark.IMAGENET_C: SLOW_SGD}
    state = ("model", "optimiser")

    def __init__(self, model: Classifier, lr: Amount = 1e-3, optimiser: OptimiserName = "adam") -> None:
        super().__init__(model)
        use_batch_statistics(model)
        self.optimiser = make_optimiser(optimiser, normalisation_parameters(model), lr)

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        logits: Tensor = self.model(x)
        if self.is_learning:
            take_step(self.optimiser, entropy(logits).mean())
        return logits
