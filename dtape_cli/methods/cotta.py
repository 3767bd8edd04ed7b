"""CoTTA (Wang et al., 2022): a mean teacher with augmentation-averaged targets and stochastic restore."""

from collections.abc import Sequence

from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.methods.losses import cross_entropy
from dtape_cli.methods.mean_teacher import MeanTeacher


class Cotta(MeanTeacher):
    def __init__(
        self,
        model: Classifier,
        lr: float = 1e-3,
        momentum: float = 0.999,
        augmentations: int = 32,
        threshold: float = 0.92,
        restore: float = 0.01,
    ) -> None:
        super().__init__(model, lr, momentum, augmentations, threshold, restore)

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        (target,) = self.teach([x])
        self.learn(cross_entropy(target, self.student(x)).mean())
        return target
