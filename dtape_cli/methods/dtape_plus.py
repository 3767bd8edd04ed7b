"""dtape-plus: several views, weighted by how reliable each has lately been. docs/method.md gives the reasons."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import BlendRecent, Moments
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.diffusion.equalising import equalise
from dtape_cli.diffusion.settings import PLUS_VIEWS, Sampler
from dtape_cli.methods.base import Method
from dtape_cli.methods.losses import confidence, cross_entropy, entropy
from dtape_cli.methods.spectrum import matched, mean_levels, spectrum
from dtape_cli.methods.updates import adam, follow, frozen_copy

WINDOW = 32  # "lately" is the batch, or about this many images where batches are smaller
IMAGES_A_STEP = 100  # smaller batches add their gradients up to this
PROBE_SOURCE_SHARE = 0.85  # with less, one class looks like many; with more, a strong shift looks like one class
SHARPENING = 2  # soft targets alone let the student drift toward uncertainty
SURE = 0.9
OFFSETS = ((0, 0), (1, 1), (0, 1), (1, 0))  # each view meets the network's strides differently


def _shifted(x: Tensor, number: int) -> Tensor:
    down, right = OFFSETS[number % len(OFFSETS)]
    return F.pad(x, (0, right, 0, down), mode="reflect")[..., down:, right:]


class DtapePlus(Method):
    """`model` is the teacher. It sees each view as it is, and the student sees its mirror image."""

    projections: ClassVar[Sequence[Sampler]] = PLUS_VIEWS
    prefers_bf16 = True

    def __init__(
        self,
        model: Classifier,
        lr: float = 0.015,  # in units of the median weight, which differs tenfold between classifiers
        momentum: float = 0.99,
        restore: float = 0.01,  # how far each step pulls the student back to the source
        source_share: float = 0.6,
        selectivity: float = 8.0,  # 0 weights all views alike
        lopsided: float = 0.18,  # the concentration of classes, from 0 to 1, at which adaptation is off
        equalised: bool = True,
        matching: bool = True,
        mirror: bool = True,
        shift: bool = True,
    ) -> None:
        super().__init__(model)
        self.student = frozen_copy(model)
        self.source = [parameter.detach().clone() for parameter in model.parameters()]
        median_weight = float(torch.cat([weights.flatten() for weights in self.source]).abs().median())
        self.optimiser = adam(self.student.parameters(), lr * median_weight)
        self.lr, self.momentum, self.restore = lr, momentum, restore
        self.source_share, self.selectivity, self.lopsided = source_share, selectivity, lopsided
        self.equalised, self.matching, self.mirror, self.shift = equalised, matching, mirror, shift
        self.seen, self.unlearned = 0, 0.0
        self.statistics: dict[str, list[Moments]] = {}
        self.averages: dict[str, Tensor] = {}
        self.sure, self.overturned = (torch.zeros(model.classes, device=model.mean.device) for _ in range(2))

    def _lately(self, name: str, value: Tensor, batch_share: float) -> Tensor:
        self.averages[name] = self.averages.get(name, value).lerp(value, batch_share)
        return self.averages[name]

    def _logits(self, network: Classifier, name: str, x: Tensor, batch_share: float, source_share: float) -> Tensor:
        with BlendRecent(self.statistics.setdefault(name, []), batch_share, source_share):
            logits: Tensor = network(x)
        return logits

    def _trust(self, x: Tensor, batch_share: float) -> float:
        """Near 1 where recent images cover the classes; near 0 where their statistics would describe one class."""
        classes = self.model.classes
        predicted = self._logits(self.model, "probe", x, batch_share, PROBE_SOURCE_SHARE).argmax(1)
        shares = self._lately("classes", F.one_hot(predicted, classes).float().mean(0), batch_share)
        concentration = (classes * float(shares.square().sum()) - 1) / (classes - 1)
        return min(1.0, max(0.0, 1.5 * (1 - concentration / self.lopsided)))

    def _matched(self, number: int, view: Tensor, batch_share: float, trust: float) -> Tensor:
        spectra = spectrum(view)
        return matched(spectra, self._lately(f"levels {number}", mean_levels(spectra), batch_share), trust)

    def _is_handed(self, plain: Tensor, mirrored: Tensor) -> Tensor:
        """Marks images of classes that a mirror turns into others, such as digits and arrows."""
        predicted, is_sure = plain.argmax(1), confidence(plain) > SURE
        self.sure.index_add_(0, predicted, is_sure.float())
        self.overturned.index_add_(0, predicted, (is_sure & (mirrored.argmax(1) != predicted)).float())
        return ((self.overturned >= 2) & (self.overturned > self.sure / 3))[predicted]

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        self.seen += len(x)
        batch_share = len(x) / min(self.seen, max(len(x), WINDOW))
        direct = [x, equalise(x)] if self.equalised else [x]
        trust = self._trust(views[0] if views else direct[-1], batch_share)
        shares = (batch_share, 1 - trust * (1 - self.source_share))
        restored = [*direct[1:], *views]
        if self.matching and x.shape[-1] == CIFAR_SIZE:  # the size at which the typical spectrum is known
            restored = [self._matched(number, view, batch_share, trust) for number, view in enumerate(restored)]

        taught, learned = [], []
        for number, view in enumerate([x, *restored]):
            one, other = (_shifted(view, number), _shifted(view, number ^ 1)) if self.shift else (view, view)
            taught.append(self._logits(self.model, f"teacher {number}", one, *shares))
            with torch.set_grad_enabled(self.lr > 0):
                learned.append(
                    self._logits(self.student, f"student {number}", other.flip(3) if self.mirror else other, *shares)
                )
        of_teacher, of_student = torch.stack(taught), torch.stack(learned)
        of_views = (of_teacher + of_student.detach()) / 2
        weights = (-self.selectivity * self._lately("entropy", entropy(of_views).mean(1), batch_share)).softmax(0)
        plain, mirrored, both = (
            torch.einsum("v,vnc->nc", weights, z) for z in (of_teacher, of_student.detach(), of_views)
        )
        handed = self._is_handed(plain, mirrored) & self.mirror
        target = torch.where(handed[:, None], plain, both)
        if self.lr > 0:
            self._learn(trust * cross_entropy(SHARPENING * target, of_student).mean(0) * ~handed, trust)
        return target

    def _learn(self, losses: Tensor, trust: float) -> None:
        (losses.sum() / max(len(losses), IMAGES_A_STEP)).backward()
        self.unlearned += trust * len(losses)
        if self.unlearned >= IMAGES_A_STEP:
            self.unlearned = 0.0
            self.optimiser.step()
            self.optimiser.zero_grad()
            follow(self.student.parameters(), self.source, 1 - self.restore)
            follow(self.model.parameters(), self.student.parameters(), self.momentum)


class PlusDirect(DtapePlus):
    """dtape-plus without projection, for images that no diffusion model fits."""

    projections = ()
