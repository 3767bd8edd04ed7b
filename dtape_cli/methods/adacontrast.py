"""AdaContrast (Chen et al., 2022): contrastive learning, with pseudo-labels refined by their neighbours."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.statistics import use_batch_statistics
from dtape_cli.methods.augmentation import contrastive_view, flip_some
from dtape_cli.methods.base import Method
from dtape_cli.methods.draws import generator
from dtape_cli.methods.published import Benchmark, Published
from dtape_cli.methods.ranges import Amount, Count, PositiveAmount, PositiveCount, Share
from dtape_cli.methods.updates import follow, take_step

STATISTICS_MOMENTUM = 0.1


def _unit_features(model: Classifier, x: Tensor) -> tuple[Tensor, Tensor]:
    features, logits = model.features_and_logits(x)
    return F.normalize(features), logits


class AdaContrast(Method):
    published: ClassVar[Published] = {Benchmark.IMAGENET_C: {}}
    state = ("model", "follower", "optimiser", "keys", "key_labels", "bank", "bank_probabilities")

    def __init__(
        self,
        model: Classifier,
        lr: Amount = 2e-4,
        momentum: Share = 0.999,
        memory: PositiveCount = 16384,
        neighbours: PositiveCount = 10,
        warm_up: Count = 1024,
        temperature: PositiveAmount = 0.07,
    ) -> None:
        super().__init__(model)
        self.follower = frozen_copy(model)
        use_batch_statistics(self.follower)
        trained = model.requires_grad_().parameters()
        self.optimiser = torch.optim.SGD(trained, lr, momentum=0.9, weight_decay=1e-4, nesterov=True, foreach=True)
        self.momentum, self.memory, self.temperature = momentum, memory, temperature
        self.neighbours, self.warm_up = neighbours, max(neighbours, min(warm_up, memory))
        # Each is oldest first, and made on the first batch, when the features' width is known.
        self.keys = self.key_labels = self.bank = self.bank_probabilities = torch.empty(0, device=model.mean.device)

    @torch.no_grad()
    def _pseudo_labels(self, weak: Tensor) -> Tensor:
        features, logits = _unit_features(self.model, weak)
        if not len(self.keys):
            device, draws = weak.device, generator(weak.device)
            self.keys = F.normalize(torch.randn(self.memory, features.shape[1], device=device, generator=draws))
            self.key_labels = torch.randint(self.model.classes, (self.memory,), device=device, generator=draws)
        if len(self.bank) < self.warm_up:
            return logits.argmax(1)
        nearest = (features @ self.bank.T).topk(self.neighbours).indices
        return self.bank_probabilities[nearest].mean(1).argmax(1)

    def _remember(self, old: Tensor, new: Tensor) -> Tensor:
        return torch.cat([old, new])[-self.memory :]

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        use_batch_statistics(self.model, STATISTICS_MOMENTUM)
        weak = flip_some(x)
        labels = self._pseudo_labels(weak)

        queries, logits = _unit_features(self.model, contrastive_view(x))
        follow(self.follower.parameters(), self.model.parameters(), self.momentum)
        keys, _ = _unit_features(self.follower, contrastive_view(x))
        negatives = (queries @ self.keys.T).masked_fill(labels[:, None] == self.key_labels, -torch.inf)
        similarities = torch.cat([(queries * keys).sum(1, keepdim=True), negatives], 1) / self.temperature
        self.keys, self.key_labels = self._remember(self.keys, keys), self._remember(self.key_labels, labels)

        shares = logits.softmax(1).mean(0)
        contrast, diversity = -similarities.log_softmax(1)[:, 0].mean(), (shares * (shares + 1e-8).log()).sum()
        use_batch_statistics(self.model)  # no momentum, or activation checkpointing would count the batch twice
        take_step(self.optimiser, F.cross_entropy(logits, labels) + contrast + diversity)

        with torch.no_grad():
            features, logits = _unit_features(self.follower, weak)
            self.bank = self._remember(self.bank, features)
            self.bank_probabilities = self._remember(self.bank_probabilities, logits.softmax(1))
            scored: Tensor = self.model.eval()(x)
        return scored
