"""What CoTTA, RMT and D-TAPE share: a student that learns, and a teacher that follows it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.statistics import use_batch_statistics
from dtape_cli.methods.augmentation import augment
from dtape_cli.methods.base import Method
from dtape_cli.methods.losses import confidence
from dtape_cli.methods.updates import OptimiserName, follow, make_optimiser, restore_at_random, take_step


class MeanTeacher(Method):
    """`model` is the teacher."""

    prefers_bf16 = True

    def __init__(
        self,
        model: Classifier,
        lr: float,
        momentum: float,
        augmentations: int = 0,
        threshold: float = 0.0,
        restore: float = 0.0,
        optimiser: OptimiserName = "adam",
    ) -> None:
        super().__init__(model)
        use_batch_statistics(model)
        self.student = frozen_copy(model)
        self.anchor = frozen_copy(model) if augmentations or restore else None
        self.optimiser = make_optimiser(optimiser, self.student.parameters(), lr)
        self.momentum, self.augmentations, self.threshold, self.restore = momentum, augmentations, threshold, restore

    def teach(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The teacher's logits for each input; averaged over augmentations if the source is unsure of the first."""
        if self.anchor and self.augmentations and confidence(self.anchor(inputs[0])).mean() < self.threshold:
            return [torch.stack([self.model(augment(x)) for _ in range(self.augmentations)]).mean(0) for x in inputs]
        return [self.model(x) for x in inputs]

    def learn(self, loss: Tensor) -> None:
        take_step(self.optimiser, loss)
        follow(self.model.parameters(), self.student.parameters(), self.momentum)
        if self.anchor and self.restore:
            restore_at_random(self.student, self.anchor, self.restore)
