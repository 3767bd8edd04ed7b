"""Predicting with the parts that are in use."""

import copy
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.methods.base import Method
from dtape_cli.methods.plus.mirror import MirrorCheck
from dtape_cli.methods.plus.norm import AdaptiveNorm, Mixture
from dtape_cli.methods.plus.views import Views

Looks = dict[int, Tensor]  # logits, by the number of their view


class ViewEnsemble(Method):
    """`model` is the teacher. It takes the first look at each view, and the student a second, at its mirror image."""

    def __init__(self, model: Classifier, views: Views, learns: bool, mirror: bool) -> None:
        super().__init__(model)
        device = model.mean.device
        self.frozen = frozen_copy(model) if learns else copy.copy(model)  # which shares the weights
        self.frozen.use_bf16 = False  # so that staying frozen gives exactly what `source` gives
        self.student = frozen_copy(model) if learns else None
        self.views, self.mirror_check = views.to(device), MirrorCheck(model.classes).to(device)
        self.base_norm, self.balanced_norm = AdaptiveNorm(model), AdaptiveNorm(model)
        self.teacher_norms = nn.ModuleList(AdaptiveNorm(model) for _ in range(views.most))
        self.student_norms = nn.ModuleList(AdaptiveNorm(model) for _ in range(views.most))
        self.mirror, self.looks_twice = mirror, learns or mirror or views.shift

        self.updates = 0
        self.is_matching = False
        self.statistics = "stored"  # or "balanced" or "batch"
        self.weights: dict[int, float] = {}  # of the views in use; with none, the source weights see the originals
        self.bias: Tensor | None = None  # what drift adds to the logits of every image

    @property
    def unlearned_model(self) -> Classifier:
        """The source weights; in the faster precision, where a teacher that never learns has them."""
        return self.frozen if self.student else self.model

    def _frozen_look(self, x: Tensor) -> Tensor:
        """One pass serves the prediction, the health check and the verdict."""
        if self.frozen_logits is None:
            self.frozen_logits = self.frozen.forward(x)
        return self.frozen_logits

    def _first_look(self, number: int, view: Tensor, mixture: Mixture | None = None) -> Tensor:
        if number == 0 and self.statistics == "stored" and not self.updates:
            return self._frozen_look(view)
        logits: Tensor = self.teacher_norms[number](self.model, self.views.shifted(view, number), mixture)
        return logits

    def _second_looks(self, views: dict[int, Tensor], mixture: Mixture | None = None) -> Looks:
        looks = {}
        for number in self.weights if self.looks_twice else ():
            view = self.views.shifted(views[number], number ^ 1)
            view = view.flip(3) if self.mirror else view
            looks[number] = self.student_norms[number](self.student or self.model, view, mixture)
        return looks

    def _weighted(self, looks: Looks) -> Tensor:
        return torch.stack([weight * looks[number].detach() for number, weight in self.weights.items()]).sum(0)

    def _combined(self, first: Looks, second: Looks) -> Tensor:
        plain = self._weighted(first)
        if not second:
            return plain
        both = (plain + self._weighted(second)) / 2
        return torch.where(self.mirror_check.allows(plain)[:, None], both, plain)

    def _centred(self, logits: Tensor) -> Tensor:
        return logits if self.bias is None else logits - self.bias

    def _norm_of_originals(self) -> AdaptiveNorm | None:
        return {"batch": self.base_norm, "balanced": self.balanced_norm}.get(self.statistics)

    @torch.no_grad()
    def _predict(self, x: Tensor, projections: Sequence[Tensor]) -> Tensor:
        """By the latest judgement, and with the statistics that it fitted. So the mix of classes cannot matter."""
        if not self.weights:
            norm = self._norm_of_originals()
            return norm.forward(self.unlearned_model, x) if norm else self._frozen_look(x)
        views = {number: self.views(number, x, projections, self.is_matching, fit=False) for number in self.weights}
        first = {number: self._first_look(number, view) for number, view in views.items()}
        return self._centred(self._combined(first, self._second_looks(views)))

    def _count_parts(self, logits: Tensor) -> None:
        in_use = {self.views.name(number) for number in self.weights if number}
        if self.statistics != "stored":
            in_use.add(f"{self.statistics} statistics")
        if self.is_matching and any(str(number) in self.views.matchers for number in self.weights):
            in_use.add("matching")
        if self.bias is not None:
            in_use.add("centring")
        if self.weights and self.updates:
            in_use.add("learning")
        counts = dict.fromkeys(sorted(in_use), len(logits))
        if self.weights and self.mirror:
            counts["mirror"] = int(self.mirror_check.allows(logits).sum())
        if not self.weights and self.statistics == "stored":
            counts["frozen model"] = len(logits)
        self.parts_in_use = counts

    def export(self, batches: Iterable[Tensor]) -> Classifier:
        """What last predicted from the originals, with the statistics that it had."""
        is_teacher = 0 in self.weights
        model = frozen_copy(self.model if is_teacher else self.frozen)
        norm = cast(AdaptiveNorm, self.teacher_norms[0]) if is_teacher else self._norm_of_originals()
        if norm and self.statistics != "stored":
            norm.store_in(model)
        return model
