"""RoTTA (Yuan et al., 2023): a mean teacher that learns from a class-balanced memory, with slow statistics."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.statistics import batch_norms, channels_second, normalisation_parameters, stored_moments
from dtape_cli.methods.augmentation import augment
from dtape_cli.methods.base import Method
from dtape_cli.methods.losses import cross_entropy, entropy
from dtape_cli.methods.published import Benchmark, Published
from dtape_cli.methods.ranges import Amount, PositiveCount, Share
from dtape_cli.methods.updates import adam, follow, take_step


@contextmanager
def robust_batch_norm(model: Classifier, rate: float) -> Iterator[None]:
    """One pass moves the stored statistics toward its own, and is normalised by the result."""
    before = {layer: stored_moments(layer) for layer in batch_norms(model)}  # checkpointing runs a layer twice

    def move(layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        x, stored = inputs[0], before[layer]
        values = channels_second(layer, x)
        axes = [0, *range(2, values.ndim)]
        variance, mean = torch.var_mean(values.to(stored.mean.dtype), axes, correction=0, keepdim=True)
        mean = stored.mean.view_as(mean).lerp(mean, rate)
        variance = stored.variance.view_as(variance).lerp(variance, rate)
        layer.running_mean, layer.running_var = mean.detach().flatten(), variance.detach().flatten()
        if not x.requires_grad:
            return None
        # Equal to x, but with the gradient that passes through the statistics.
        spread = (variance + layer.eps).sqrt()
        same = ((values - mean) * (spread.detach() / spread) + mean.detach()).to(x.dtype)
        return same if values is x else same.movedim(1, -1), *inputs[1:]

    with ExitStack() as stack:
        for layer in before:
            stack.enter_context(layer.register_forward_pre_hook(move))
        yield


class Rotta(Method):
    """`model` is the teacher. The memory is four lists, with an entry for each image that it holds."""

    published: ClassVar[Published] = {Benchmark.IMAGENET_C: {}}
    state = ("model", "student", "optimiser", "images", "labels", "uncertainties", "arrivals", "seen")

    def __init__(
        self,
        model: Classifier,
        lr: Amount = 1e-3,
        momentum: Share = 0.999,
        memory: PositiveCount = 64,  # images, and also those between two updates
        statistics_rate: Share = 0.05,
    ) -> None:
        super().__init__(model)
        self.student = frozen_copy(model)
        self.optimiser = adam(normalisation_parameters(self.student), lr)
        self.momentum, self.memory, self.statistics_rate = momentum, memory, statistics_rate
        self.images: list[Tensor] = []
        self.labels: list[int] = []
        self.uncertainties: list[float] = []  # as shares of the greatest entropy
        self.arrivals: list[int] = []
        self.seen = 0

    def _staleness(self, arrival: int) -> float:
        return 1 / (1 + math.exp((arrival - self.seen) / self.memory))

    def _rivals(self, label: int) -> list[int]:
        """The places for which an image of this class must compete. None, while there is room."""
        sizes = Counter(self.labels)
        if sizes[label] >= self.memory / self.model.classes:
            return [place for place, other in enumerate(self.labels) if other == label]
        if len(self.labels) < self.memory:
            return []
        largest = max(sizes.values())
        return [place for place, other in enumerate(self.labels) if sizes[other] == largest]

    def _offer(self, image: Tensor, label: int, uncertainty: float) -> None:
        """It takes the place of the stalest and least certain rival, if it is better."""
        scores = {at: self._staleness(self.arrivals[at]) + self.uncertainties[at] for at in self._rivals(label)}
        if scores:
            worst = max(scores, key=scores.__getitem__)
            if scores[worst] <= self._staleness(self.seen) + uncertainty:
                return
            del self.images[worst], self.labels[worst], self.uncertainties[worst], self.arrivals[worst]
        self.images.append(image.clone())
        self.labels.append(label)
        self.uncertainties.append(uncertainty)
        self.arrivals.append(self.seen)

    def _learn(self) -> None:
        x = torch.stack(self.images)
        timeliness = x.new_tensor([1 - self._staleness(arrival) for arrival in self.arrivals])
        with robust_batch_norm(self.model, self.statistics_rate):
            target = self.model(x)
        with robust_batch_norm(self.student, self.statistics_rate):
            losses = cross_entropy(target, self.student(augment(x)))
            take_step(self.optimiser, (timeliness * losses).mean())
        follow(normalisation_parameters(self.model), normalisation_parameters(self.student), self.momentum)

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        logits: Tensor = self.model(x)
        if not self.is_learning:
            return logits
        uncertainties = entropy(logits) / math.log(self.model.classes)
        for offered in zip(x, logits.argmax(1).tolist(), uncertainties.tolist(), strict=True):
            self._offer(*offered)
            self.seen += 1
            if self.seen % self.memory == 0:
                self._learn()
        return logits
