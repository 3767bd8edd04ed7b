"""Choosing the parts anew from a window of images, and learning from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from dtape_cli.classifiers.classifier import SMALLER, Classifier
from dtape_cli.classifiers.statistics import FEW_IMAGES, batch_norms, source_share
from dtape_cli.diffusion.lowpass import resized
from dtape_cli.methods.losses import cross_entropy, entropy
from dtape_cli.methods.plus import judging
from dtape_cli.methods.plus.drift import Reading, read
from dtape_cli.methods.plus.ensemble import Looks, ViewEnsemble
from dtape_cli.methods.plus.evidence import clearance, margins
from dtape_cli.methods.plus.judging import Finding
from dtape_cli.methods.plus.norm import STORED, AdaptiveNorm, Mixture
from dtape_cli.methods.plus.views import Views
from dtape_cli.methods.updates import adam, follow

IMAGES_A_STEP = 100  # smaller batches add their gradients up to this
SHARPENING = 2  # soft targets alone let the student drift toward uncertainty
TINY = 1e-6


@dataclass(frozen=True)
class Settings:
    lr: float
    momentum: float
    restore: float
    source_share: float
    selectivity: float
    centring: float
    lopsided: float


def _median_weight(model: Classifier) -> float:
    """Without the zeros, which are most of a pruned model."""
    weights = torch.cat([model.mean.new_zeros(1), *(parameter.flatten() for parameter in model.parameters())]).abs()
    return float(weights[weights > 0].median()) if weights.any() else 0.0


class ChoosingEnsemble(ViewEnsemble):
    def __init__(self, model: Classifier, views: Views, mirror: bool, settings: Settings) -> None:
        lr = settings.lr * _median_weight(model) if settings.lr and model.has_gradients else 0.0
        super().__init__(model, views, lr > 0, mirror)
        self.settings, self.is_guarded = settings, settings.lopsided <= 1
        self.has_statistics = bool(batch_norms(model))
        self.spare_norm = AdaptiveNorm(model)
        self.optimiser = adam(self.student.parameters(), lr) if self.student else None
        self.unlearned = 0
        self.scale = 1.0  # of the teacher's margins, against the source's

    def _judge(self, x: Tensor, projections: Sequence[Tensor], unseen: int) -> Tensor:
        """Returns the logits of these images. An earlier window had all but the last `unseen`."""
        self.statistics, self.weights, self.bias = "stored", {}, None
        frozen = read(self.frozen, x)
        self.frozen_logits = frozen.logits
        if self.has_statistics and self.is_guarded and judging.is_quiet(frozen):
            return frozen.logits
        finding, mixture, base = self._choose_statistics(frozen, x, projections)
        if finding is Finding.NO_DRIFT:
            return frozen.logits

        views, first = self._first_looks(x, projections, mixture, finding)
        if self.updates and self.is_guarded and not self._keeps_learning(first[0], x, mixture):
            return self._judge(x, projections, unseen)
        clear = self._choose_views(first, base, finding)
        if not self.weights:
            return self._unless_frozen_is_better(base, clearance(base), frozen, finding)

        may_learn = self.statistics == "batch" or not self.has_statistics
        is_learning = self.is_learning and may_learn and self.student is not None
        with torch.set_grad_enabled(is_learning):
            second = self._second_looks(views, mixture)
        if second and self.is_guarded:
            self.mirror_check.observe(self._weighted(first), self._weighted(second))
        logits = self._unless_frozen_is_better(self._combined(first, second), clear, frozen, finding)
        if self.weights and finding is Finding.VARIED and self.settings.centring:
            self.bias = self.settings.centring * logits.mean(0)
        logits = self._centred(logits)
        if self.weights and is_learning:
            self._learn(logits, second, unseen)
        return logits

    def _choose_statistics(
        self, frozen: Reading, x: Tensor, projections: Sequence[Tensor]
    ) -> tuple[Finding, Mixture, Tensor]:
        """What the stream shows, the statistics that suit it, and the logits that a view must live up to."""
        if not self.has_statistics:
            return Finding.VARIED if judging.is_varied(frozen.logits) else Finding.UNCLEAR, STORED, frozen.logits
        own = Mixture(source_share(len(x)) if len(x) < FEW_IMAGES // 2 else 0.0)
        batch = self.base_norm(self.unlearned_model, x, own)
        finding, restored = Finding.MIXED, frozen
        needs_evidence = self.is_guarded and not judging.is_plainly_mixed(frozen)
        if needs_evidence and self._is_textured(frozen, batch, x):
            finding = Finding.TEXTURED
        elif needs_evidence:
            if number := self.views.most_restored(projections):
                restored = read(self.unlearned_model, self.views.unshrunk(number, x, projections))
            finding = judging.diagnose(frozen, restored, batch, self.settings.lopsided)
        if finding in (Finding.MIXED, Finding.TEXTURED):
            self.statistics = "batch"
        elif finding is Finding.UNCLEAR:
            balanced = Mixture.balanced(judging.witness(frozen, restored).logits)
            logits = self.balanced_norm(self.unlearned_model, x, balanced)
            self.statistics = judging.best_statistics(frozen, batch, logits)
            if self.statistics == "balanced":
                return finding, balanced, logits
        if self.statistics == "batch":
            return finding, own._replace(near=self.settings.source_share), batch
        return finding, STORED, restored.logits if finding is Finding.RESTORED else frozen.logits

    def _is_textured(self, frozen: Reading, batch: Tensor, x: Tensor) -> bool:
        if not (self.views.is_large and self.model.takes_smaller_images and judging.may_be_textured(frozen, batch)):
            return False
        shrunk = resized(x, round(SMALLER * self.model.size))
        return judging.rests_on_texture(frozen, self.unlearned_model(shrunk))

    def _first_looks(
        self, x: Tensor, projections: Sequence[Tensor], mixture: Mixture, finding: Finding
    ) -> tuple[dict[int, Tensor], Looks]:
        """The views are matched to the spectrum of the domain, unless one shows that they are clearer without."""
        matchable = self.views.matchable(projections)
        self.is_matching = bool(matchable) and (self.statistics == "batch" or finding is Finding.VARIED)
        views = {n: self.views(n, x, projections, self.is_matching, fit=True) for n in self.views.numbers(projections)}
        looks = {number: self._first_look(number, view, mixture) for number, view in views.items()}
        if self.is_matching and self.is_guarded and self._doubts_matching(looks[0], looks[matchable[0]]):
            trial = self.views(matchable[0], x, projections, matching=False, fit=False)
            unmatched = self.spare_norm(self.model, self.views.shifted(trial, matchable[0]), mixture)
            self.is_matching = not judging.is_clearer(unmatched, looks[matchable[0]])
            for number in () if self.is_matching else matchable:
                views[number] = self.views(number, x, projections, matching=False, fit=False)
                looks[number] = self._first_look(number, views[number], mixture)
        return views, looks

    def _doubts_matching(self, originals: Tensor, matched: Tensor) -> bool:
        """The trial takes a pass. Large images get it only where matching has visibly done harm."""
        return not self.views.is_large or judging.is_clearer(originals, matched)

    def _choose_views(self, looks: Looks, base: Tensor, finding: Finding) -> float:
        """Returns their clearance, whether or not that is enough."""
        comparable = {number: logits / self.scale for number, logits in looks.items()}
        admitted = self._admitted(comparable, base, finding)
        doubts = torch.tensor([self._doubt(looks[number]) for number in admitted])
        weights = dict(zip(admitted, (-self.settings.selectivity * doubts).softmax(0).tolist(), strict=True))
        clear: float = sum(weight * clearance(comparable[number]) for number, weight in weights.items())
        is_own_base = finding is Finding.RESTORED
        if is_own_base or not self.is_guarded or judging.matches_base(clear, base, len(weights)):
            self.weights = weights
        return clear

    def _admitted(self, looks: Looks, base: Tensor, finding: Finding) -> Looks:
        if not self.is_guarded:
            return looks
        if self.statistics != "stored" or finding in (Finding.RESTORED, Finding.VARIED):
            return {number: logits for number, logits in looks.items() if judging.keeps_the_cue(logits, base)}
        better = {number: logits for number, logits in looks.items() if judging.improves_on_frozen(logits, base)}
        return better and {0: looks[0]} | better

    def _doubt(self, logits: Tensor) -> float:
        """Views of several sizes have entropies that do not compare."""
        if self.views.is_large:
            return -float(margins(logits).mean().clamp_min(TINY).log())
        return float(entropy(logits).mean())

    def _unless_frozen_is_better(self, logits: Tensor, clear: float, frozen: Reading, finding: Finding) -> Tensor:
        is_restored = finding is Finding.RESTORED and self.weights  # it may rightly narrow the classes
        is_adapted = self.weights or self.statistics != "stored"
        if not self.is_guarded or is_restored or (is_adapted and judging.beats_frozen(clear, logits, frozen, finding)):
            return logits
        self.statistics, self.weights = "stored", {}
        return frozen.logits

    def _keeps_learning(self, learned: Tensor, x: Tensor, mixture: Mixture) -> bool:
        """Learning changes the size of all margins, which is no evidence. If it has lost the classes, it is undone."""
        source = self.spare_norm(self.frozen, x, mixture)
        if not judging.has_strayed(learned, source):
            self.scale = max(clearance(learned), TINY) / max(clearance(source), TINY)
            return True
        for network in filter(None, (self.model, self.student)):
            follow(network.parameters(), self.frozen.parameters(), 0.0)
        self.updates, self.scale = 0, 1.0
        return False

    def _learn(self, target: Tensor, second: Looks, unseen: int) -> None:
        assert self.student is not None and self.optimiser is not None
        is_usable = self.mirror_check.allows(target)
        is_usable[:-unseen] = False
        if not is_usable.any() or not all(logits.requires_grad for logits in second.values()):
            return
        for number, logits in second.items():
            loss = (cross_entropy(SHARPENING * target, logits) * is_usable).sum()
            norm = cast(AdaptiveNorm, self.student_norms[number])
            with norm.in_use(self.student):  # activation checkpointing runs the layers again
                (loss / (len(second) * max(unseen, IMAGES_A_STEP))).backward()
        self.unlearned += unseen
        if self.unlearned >= IMAGES_A_STEP:
            self.unlearned = 0
            self.updates += 1
            self.optimiser.step()
            self.optimiser.zero_grad()
            follow(self.student.parameters(), self.frozen.parameters(), 1 - self.settings.restore)
            follow(self.model.parameters(), self.student.parameters(), self.settings.momentum)
