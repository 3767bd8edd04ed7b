"""CoTTA (Wang et al., 2022): a mean teacher with augmentation-averaged targets and stochastic restore."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.methods.losses import cross_entropy
from dtape_cli.methods.mean_teacher import MeanTeacher
from dtape_cli.methods.published import FAST_SGD, Benchmark, Published
from dtape_cli.methods.ranges import Amount, Count, Share
from dtape_cli.methods.updates import OptimiserName


class Cotta(MeanTeacher):
    published: ClassVar[Published] = {
        Benchmark.CIFAR100_C: {"threshold": 0.72},
        Benchmark.IMAGENET_C: FAST_SGD | {"threshold": 0.1, "restore": 0.001},
    }
    state = ("model", "student", "optimiser")

    def __init__(
        self,
        model: Classifier,
        lr: Amount = 1e-3,
        momentum: Share = 0.999,
        augmentations: Count = 32,
        threshold: Share = 0.92,
        restore: Share = 0.01,
        optimiser: OptimiserName = "adam",
    ) -> None:
        super().__init__(model, lr, momentum, augmentations, threshold, restore, optimiser)

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        (target,) = self.teach([x])
        if self.is_learning:
            self.learn(cross_entropy(target, self.student(x)).mean())
        return target
