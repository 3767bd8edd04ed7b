"""The method itself: judge a window of recent images, predict by what was found, and learn."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.statistics import batch_norms, source_share
from dtape_cli.diffusion.reference import Reference
from dtape_cli.diffusion.settings import PLUS_VIEWS, Sampler
from dtape_cli.methods.base import Method
from dtape_cli.methods.losses import cross_entropy, entropy
from dtape_cli.methods.plus import judging
from dtape_cli.methods.plus.drift import Reading, read
from dtape_cli.methods.plus.evidence import clearance
from dtape_cli.methods.plus.judging import Finding
from dtape_cli.methods.plus.mirror import MirrorCheck
from dtape_cli.methods.plus.norm import STORED, AdaptiveNorm, Mixture
from dtape_cli.methods.plus.views import Views, is_large
from dtape_cli.methods.ranges import Amount, PositiveAmount, Share
from dtape_cli.methods.updates import adam, follow

WINDOW = 32  # images that are judged together, where batches are smaller
IMAGES_A_STEP = 100  # smaller batches add their gradients up to this
MOST_LARGE_IMAGES = 16  # of a batch that are learned from, since their gradients take much memory
SHARPENING = 2  # soft targets alone let the student drift toward uncertainty
TINY = 1e-6

Looks = dict[int, Tensor]  # logits, by the number of their view


class DtapePlus(Method):
    """`model` is the teacher. It sees each view as it is, and the student sees its mirror image."""

    projections: ClassVar[Sequence[Sampler]] = PLUS_VIEWS
    prefers_bf16 = True
    guards_itself = True
    version = 3
    state = (
        "model", "student", "optimiser", "views", "mirror_check", "base_norm", "balanced_norm", "teacher_norms",
        "student_norms", "window", "unjudged", "unlearned", "updates", "is_matching", "scale", "statistics", "weights",
    )  # fmt: skip

    def __init__(
        self,
        model: Classifier,
        reference: Reference,
        lr: Amount = 0.015,  # in units of the median weight, which differs tenfold between classifiers
        momentum: Share = 0.99,
        restore: Share = 0.01,  # how far each step pulls the student back to the source
        source_share: Share = 0.6,
        selectivity: Amount = 8.0,  # 0 weights all views alike
        lopsided: PositiveAmount = 0.18,  # how narrow the classes may be before batch statistics must prove themselves
        equalised: bool = True,
        matching: bool = True,
        mirror: bool = True,
        shift: bool = True,
    ) -> None:
        super().__init__(model)
        self.frozen, self.student = frozen_copy(model), frozen_copy(model)
        self.frozen.use_bf16 = False  # so that staying frozen gives exactly what `source` gives
        self.views = Views(model, reference, len(self.projections), equalised, matching, shift)
        self.views.to(model.mean.device)
        self.base_norm, self.balanced_norm, self.spare_norm = (AdaptiveNorm(model) for _ in range(3))
        self.teacher_norms = nn.ModuleList(AdaptiveNorm(model) for _ in range(self.views.most))
        self.student_norms = nn.ModuleList(AdaptiveNorm(model) for _ in range(self.views.most))
        self.mirror_check = MirrorCheck(model.classes).to(model.mean.device)
        self.is_large = is_large(model)
        self.has_statistics = bool(batch_norms(model))
        weights = torch.cat([model.mean.new_zeros(1), *(parameter.flatten() for parameter in model.parameters())]).abs()
        self.learns = lr > 0 and model.has_gradients and bool(weights.any())
        self.optimiser = None
        if self.learns:  # a pruned model's median is zero
            self.optimiser = adam(self.student.parameters(), lr * float(weights[weights > 0].median()))
        self.momentum, self.restore, self.mirror = momentum, restore, mirror
        self.source_share, self.selectivity, self.lopsided = source_share, selectivity, lopsided
        self.is_guarded = lopsided <= 1

        self.window: list[Tensor] = []  # recent images, then each of their projections
        self.unjudged, self.unlearned, self.updates = 0, 0, 0
        self.is_matching = False
        self.scale = 1.0  # of the teacher's margins, against the source's
        self.statistics = "stored"  # or "balanced" or "batch"
        self.weights: dict[int, float] = {}  # of the views in use; with none, the source weights see the originals

    @classmethod
    def defaults_for(cls, model: Classifier) -> dict[str, Any]:
        """Views of several sizes have entropies that do not compare, and a pixel's shift is nothing to them."""
        return {"selectivity": 0.0, "shift": False} if is_large(model) else {}

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        self._remember([x, *views])
        if 2 * self.unjudged >= len(self.window[0]):
            logits = self._judge(self.window[0], self.window[1:])[-len(x) :]
            self.unjudged = 0
        else:
            logits = self._predict(x, views)
        self._count_parts(logits)
        self.window = [part[-WINDOW:].clone() for part in self.window]
        return logits

    def _remember(self, batch: list[Tensor]) -> None:
        length = max(WINDOW, len(batch[0]))
        earlier = self.window or [part[:0] for part in batch]
        self.window = [torch.cat(parts)[-length:] for parts in zip(earlier, batch, strict=True)]
        self.unjudged += len(batch[0])

    def _judge(self, x: Tensor, projections: Sequence[Tensor]) -> Tensor:
        """Choose the parts anew from these images, and return their logits."""
        self.statistics, self.weights = "stored", {}
        frozen = read(self.frozen, x)
        self.frozen_logits = frozen.logits
        if self.has_statistics and self.is_guarded and judging.is_quiet(frozen):
            return frozen.logits
        views = self.views.unshrunk(x, projections)
        finding, mixture, base = self._choose_statistics(frozen, views)
        if finding is Finding.NO_DRIFT:
            return frozen.logits

        views, first = self._first_looks(self.views.shrunk(views), mixture)
        if self.updates and self.is_guarded and not self._keeps_learning(first[0], x, mixture):
            return self._judge(x, projections)
        comparable = {number: logits / self.scale for number, logits in first.items()}
        admitted = self._admitted(comparable, base, finding)
        weights = self._weights_of({number: first[number] for number in admitted})
        clear = sum(weight * clearance(comparable[number]) for number, weight in weights.items())
        is_own_base = finding is Finding.RESTORED
        if is_own_base or not self.is_guarded or judging.matches_base(clear, base, len(weights)):
            self.weights = weights
        if not self.weights:
            return self._unless_frozen_is_better(base, clearance(base), frozen, finding)

        is_learning = self.is_learning and self.learns and (self.statistics == "batch" or not self.has_statistics)
        with torch.set_grad_enabled(is_learning and not self.is_large):
            second = {number: self._second_look(number, views[number], mixture) for number in self._mirrored()}
        if self.is_guarded:
            self.mirror_check.observe(
                self._weighted({number: first[number] for number in second}), self._weighted(second)
            )
        logits = self._unless_frozen_is_better(self._combined(first, second), clear, frozen, finding)
        if is_learning and self.weights:
            self._learn(logits, second, views)
        return logits

    def _choose_statistics(self, frozen: Reading, views: list[Tensor]) -> tuple[Finding, Mixture, Tensor]:
        """What the stream shows, the statistics that suit it, and the logits that a view must live up to."""
        if not self.has_statistics:
            return Finding.UNCLEAR, STORED, frozen.logits
        x = views[0]
        own = Mixture(source_share(len(x)) if len(x) < WINDOW // 2 else 0.0)
        batch = self.base_norm(self.frozen, x, own)
        restored = read(self.frozen, views[self.views.most_restored(views)]) if len(views) > 1 else frozen
        finding = judging.diagnose(frozen, restored, batch, self.lopsided) if self.is_guarded else Finding.MIXED
        if finding is Finding.MIXED:
            self.statistics = "batch"
        elif finding is Finding.UNCLEAR:
            balanced = Mixture.balanced(judging.witness(frozen, restored).logits)
            logits = self.balanced_norm(self.frozen, x, balanced)
            self.statistics = judging.best_statistics(frozen, batch, logits)
            if self.statistics == "balanced":
                return finding, balanced, logits
        if self.statistics == "batch":
            return finding, own._replace(near=self.source_share), batch
        return finding, STORED, restored.logits if finding is Finding.RESTORED else frozen.logits

    def _first_looks(self, plain: list[Tensor], mixture: Mixture) -> tuple[list[Tensor], Looks]:
        """The views are matched to the spectrum of the domain, unless one shows that they are clearer without."""
        matchable = self.views.matchable(plain)
        self.is_matching = self.statistics == "batch" and bool(matchable)
        views = self.views.match(plain, fit=True) if self.is_matching else plain
        looks = {number: self._first_look(number, view, mixture) for number, view in enumerate(views)}
        if self.is_matching and self.is_guarded:
            number = matchable[0]
            unmatched = self.spare_norm(self.model, self.views.shifted(plain[number], number), mixture)
            if judging.is_clearer(unmatched, looks[number]):
                self.is_matching = False
                return plain, {number: self._first_look(number, view, mixture) for number, view in enumerate(plain)}
        return views, looks

    def _keeps_learning(self, learned: Tensor, x: Tensor, mixture: Mixture) -> bool:
        """Learning changes the size of all margins, which is no evidence. If it has lost the classes, it is undone."""
        source = self.spare_norm(self.frozen, x, mixture)
        if not judging.has_strayed(learned, source):
            self.scale = max(clearance(learned), TINY) / max(clearance(source), TINY)
            return True
        for network in (self.model, self.student):
            follow(network.parameters(), self.frozen.parameters(), 0.0)
        self.updates, self.scale = 0, 1.0
        return False

    def _admitted(self, looks: Looks, base: Tensor, finding: Finding) -> Looks:
        if not self.is_guarded:
            return looks
        if self.statistics != "stored" or finding is Finding.RESTORED:
            return {number: logits for number, logits in looks.items() if judging.keeps_the_cue(logits, base)}
        better = {number: logits for number, logits in looks.items() if judging.improves_on_frozen(logits, base)}
        return better and {0: looks[0]} | better

    def _weights_of(self, looks: Looks) -> dict[int, float]:
        """The surer views count more."""
        entropies = torch.tensor([float(entropy(logits).mean()) for logits in looks.values()])
        return dict(zip(looks, (-self.selectivity * entropies).softmax(0).tolist(), strict=True))

    def _unless_frozen_is_better(self, logits: Tensor, clear: float, frozen: Reading, finding: Finding) -> Tensor:
        is_restored = finding is Finding.RESTORED and self.weights  # it may rightly narrow the classes
        is_adapted = self.weights or self.statistics != "stored"
        if not self.is_guarded or is_restored or (is_adapted and judging.beats_frozen(clear, logits, frozen)):
            return logits
        self.statistics, self.weights = "stored", {}
        return frozen.logits

    def _first_look(self, number: int, view: Tensor, mixture: Mixture | None = None) -> Tensor:
        logits: Tensor = self.teacher_norms[number](self.model, self.views.shifted(view, number), mixture)
        return logits

    def _second_look(self, number: int, view: Tensor, mixture: Mixture | None = None) -> Tensor:
        view = self.views.shifted(view, number ^ 1)
        logits: Tensor = self.student_norms[number](self.student, view.flip(3) if self.mirror else view, mixture)
        return logits

    def _mirrored(self) -> list[int]:
        """The views that get a second look. Of large images, more than one would cost too much."""
        if not self.is_large:
            return list(self.weights)
        return [max(self.weights, key=lambda number: (self.views.sides[number], number))]

    def _weighted(self, looks: Looks) -> Tensor:
        parts = [weight * looks[number].detach() for number, weight in self.weights.items() if number in looks]
        return torch.stack(parts).sum(0)

    def _combined(self, first: Looks, second: Looks) -> Tensor:
        plain = self._weighted(first)
        both = (plain + self._weighted(first | second)) / 2
        return torch.where(self.mirror_check.allows(plain)[:, None], both, plain)

    def _norm_of_originals(self) -> AdaptiveNorm | None:
        return {"batch": self.base_norm, "balanced": self.balanced_norm}.get(self.statistics)

    @torch.no_grad()
    def _predict(self, x: Tensor, projections: Sequence[Tensor]) -> Tensor:
        """By the latest judgement, and with the statistics that it fitted."""
        if not self.weights:
            norm = self._norm_of_originals()
            logits: Tensor = norm(self.frozen, x) if norm else self.frozen(x)
            return logits
        views = self.views.shrunk(self.views.unshrunk(x, projections))
        if self.is_matching:
            views = self.views.match(views, fit=False)
        first = {number: self._first_look(number, views[number]) for number in self.weights}
        second = {number: self._second_look(number, views[number]) for number in self._mirrored()}
        return self._combined(first, second)

    def _learn(self, target: Tensor, second: Looks, views: list[Tensor]) -> None:
        is_usable = self.mirror_check.allows(target)
        is_usable[: -self.unjudged] = False  # an earlier window had those
        if not is_usable.any():
            return
        weights = is_usable.float()
        if self.is_large:  # a few stand for the rest, under the statistics of all
            rows = is_usable.nonzero()[:MOST_LARGE_IMAGES, 0]
            target, weights = target[rows], weights.sum() / len(rows)
            second = {number: self._second_look(number, views[number][rows]) for number in second}
        if not all(logits.requires_grad for logits in second.values()):
            return
        for number, logits in second.items():
            loss = (cross_entropy(SHARPENING * target, logits) * weights).sum()
            norm = cast(AdaptiveNorm, self.student_norms[number])
            with norm.in_use(self.student):  # activation checkpointing runs the layers again
                (loss / (len(second) * max(self.unjudged, IMAGES_A_STEP))).backward()
        self.unlearned += self.unjudged
        if self.unlearned >= IMAGES_A_STEP:
            self.unlearned = 0
            self.updates += 1
            assert self.optimiser is not None
            self.optimiser.step()
            self.optimiser.zero_grad()
            follow(self.student.parameters(), self.frozen.parameters(), 1 - self.restore)
            follow(self.model.parameters(), self.student.parameters(), self.momentum)

    def _count_parts(self, logits: Tensor) -> None:
        in_use = {self.views.name(number) for number in self.weights if number}
        if self.statistics != "stored":
            in_use.add(f"{self.statistics} statistics")
        if self.is_matching and any(str(number) in self.views.matchers for number in self.weights):
            in_use.add("matching")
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
        if norm:
            norm.store_in(model)
        return model


class PlusDirect(DtapePlus):
    """dtape-plus without projection, for when that costs too much."""

    state = DtapePlus.state
    projections = ()
