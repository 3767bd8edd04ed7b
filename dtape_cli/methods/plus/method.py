"""The method itself: its options, and when it judges the stream."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.diffusion.reference import Reference
from dtape_cli.diffusion.settings import PLUS_VIEWS, Sampler, plus_views
from dtape_cli.methods.plus.appearance import appearance, has_changed
from dtape_cli.methods.plus.choosing import ChoosingEnsemble, Settings
from dtape_cli.methods.plus.norm import AdaptiveNorm
from dtape_cli.methods.plus.views import Views, is_large
from dtape_cli.methods.ranges import Amount, Count, PositiveAmount, Share

WINDOW = 32  # images that are judged together, where batches are smaller
FIRST_REST, REST_GROWTH = 256, 4
EARLIER_SHARE = 0.5  # of the statistics that serve a rest
FOR_LARGE_IMAGES = {"lr": 0.0, "selectivity": 2.0, "centring": 0.75, "rest": 1024, "mirror": False, "shift": False}


class DtapePlus(ChoosingEnsemble):
    projections: ClassVar[Sequence[Sampler]] = PLUS_VIEWS
    prefers_bf16 = True
    guards_itself = True
    may_skip_views = True
    version = 6
    state = (
        "model", "student", "optimiser", "views", "mirror_check", "base_norm", "balanced_norm", "teacher_norms",
        "student_norms", "updates", "is_matching", "statistics", "weights", "bias", "unlearned", "scale", "window",
        "seen", "unjudged", "judged", "rest", "rested",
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
        centring: Share = 0.0,
        lopsided: PositiveAmount = 0.18,  # how narrow the classes may be before batch statistics must prove themselves
        rest: Count = 0,  # the most images between two judgements of a steady stream
        equalised: bool = True,
        matching: bool = True,
        mirror: bool = True,
        shift: bool = True,
    ) -> None:
        views = Views(model, reference, len(self.projections_at(model.size)), equalised, matching, shift)
        settings = Settings(lr, momentum, restore, source_share, selectivity, centring, lopsided)
        super().__init__(model, views, mirror, settings)
        self.longest_rest = rest
        self.window: list[Tensor] = []  # the images of recent small batches, then each of their projections
        self.seen, self.unjudged = 0, 0
        self.judged: Tensor | None = None  # the appearance of the images that were judged last
        self.rest, self.rested = 0, 0

    @classmethod
    def projections_at(cls, size: int) -> Sequence[Sampler]:
        return plus_views(size) if cls.projections is PLUS_VIEWS else cls.projections

    @classmethod
    def defaults_for(cls, model: Classifier) -> dict[str, Any]:
        return FOR_LARGE_IMAGES if is_large(model) else {}

    def left_alone(self, images: int) -> Collection[str]:
        if images == 1 and not self.is_learning:
            return self.state
        return () if self.student else ("model",)

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        self.frozen_logits = None
        if len(x) == 1:  # its answer waits for no judgement, so one that is to leave no trace needs none
            answer = self._predict(x, views)
            self._count_parts(answer)
            if self.is_learning:
                self._judge_if_due(x, views)
            return answer
        judged = self._judge_if_due(x, views)
        logits = self._predict(x, views) if judged is None else judged[-len(x) :]
        self._count_parts(logits)
        return logits

    def _with_recent(self, x: Tensor, projections: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        if len(x) >= WINDOW:  # it needs no company, and so no projection unless it has drifted
            self.window = []
            return x, projections
        batch = [x, *projections]
        earlier = self.window or [part[:0] for part in batch]
        self.window = [torch.cat([old[len(x) - WINDOW :], new]) for old, new in zip(earlier, batch, strict=True)]
        return self.window[0], self.window[1:]

    def _judge_if_due(self, x: Tensor, projections: Sequence[Tensor]) -> Tensor | None:
        self.seen += len(x)
        self.unjudged += len(x)
        x, projections = self._with_recent(x, projections)
        if 2 * self.unjudged < min(self.seen, WINDOW):
            return None
        unseen, self.unjudged = self.unjudged, 0
        if not self.longest_rest:
            return self._judge(x, projections, unseen)
        return self._judge_unless_resting(x, projections, unseen)

    def _judge_unless_resting(self, x: Tensor, projections: Sequence[Tensor], unseen: int) -> Tensor | None:
        """While judgements agree and the images look alike, ever more of them pass between two."""
        now = appearance(x)
        is_steady = self.judged is not None and not has_changed(self.judged, now)
        self.rested += unseen
        if is_steady and self.rested <= self.rest:
            return None
        norms = [module for module in self.modules() if isinstance(module, AdaptiveNorm)]
        earlier = [norm.moments.clone() for norm in norms]
        statistics, had_views, was_matching = self.statistics, bool(self.weights), self.is_matching
        logits = self._judge(x, projections, unseen)

        is_settled = is_steady and len(x) >= WINDOW and (statistics, had_views) == (self.statistics, bool(self.weights))
        longer = min(max(FIRST_REST, REST_GROWTH * self.rest), self.longest_rest)
        self.judged, self.rest, self.rested = now, longer if is_settled else 0, 0
        if is_settled and was_matching == self.is_matching:  # one window's chance mix of classes must not last
            for norm, moments in zip(norms, earlier, strict=True):
                norm.pool_with(moments, EARLIER_SHARE)
        return logits


class PlusDirect(DtapePlus):
    """dtape-plus without projection, for when that costs too much."""

    state = DtapePlus.state
    projections = ()
