"""RMT (Döbler et al., 2023): a mean teacher with a symmetric loss.

Clean images add its other three parts: a warm-up, a contrastive pull toward their classes' prototypes, and replay.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.errors import UserError
from dtape_cli.methods.augmentation import augment
from dtape_cli.methods.clean import CleanImages
from dtape_cli.methods.draws import generator
from dtape_cli.methods.losses import symmetric_cross_entropy
from dtape_cli.methods.mean_teacher import MeanTeacher
from dtape_cli.methods.published import FAST_SGD, Benchmark, Published
from dtape_cli.methods.ranges import Amount, Count, PositiveAmount, Share
from dtape_cli.methods.updates import OptimiserName
from dtape_cli.progress import Progress

PROJECTED_WIDTH = 128


def contrastive_loss(views: Tensor, temperature: float) -> Tensor:
    """`views` is (views, images, features). Each should be nearest to the other views of its own image."""
    units = F.normalize(views.flatten(0, 1))
    image = torch.arange(views.shape[1], device=views.device).repeat(len(views))
    is_itself = torch.eye(len(units), dtype=torch.bool, device=views.device)
    similarities = (units @ units.T / temperature).masked_fill(is_itself, -torch.inf)
    is_partner = (image == image[:, None]) & ~is_itself
    return -similarities.log_softmax(1)[is_partner].mean()


def _linear(inputs: int) -> nn.Module:
    """With torch's usual start, drawn from the step's own generator."""
    layer: nn.Module = nn.utils.skip_init(nn.Linear, inputs, PROJECTED_WIDTH)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5, generator())
    return layer


class Rmt(MeanTeacher):
    published: ClassVar[Published] = {Benchmark.IMAGENET_C: FAST_SGD}
    passes_kept = 2
    state = ("model", "student", "optimiser", "projector", "prototypes")

    def __init__(
        self,
        model: Classifier,
        clean: CleanImages | None,
        lr: Amount = 1e-3,
        momentum: Share = 0.999,
        warm_up: Count = 50_000,  # clean images
        replay: Amount = 1.0,  # the weight of their loss
        temperature: PositiveAmount = 0.1,
        optimiser: OptimiserName = "adam",
    ) -> None:
        super().__init__(model, lr, momentum, optimiser=optimiser)
        self.clean, self.replay, self.temperature = clean, replay, temperature
        if clean is None:
            return
        if clean.labels is None:
            raise UserError("The method rmt needs the labels of the clean images. Give them, or leave out `clean`.")
        self.labels = clean.labels.to(model.mean.device)
        self.prototypes = self._class_means(clean)
        layers = _linear(self.prototypes.shape[1]), nn.ReLU(), _linear(PROJECTED_WIDTH)
        self.projector = nn.Sequential(*layers).to(self.prototypes)
        self.optimiser.add_param_group({"params": list(self.projector.parameters())})
        self._warm_up(clean, warm_up // clean.batch_size, lr)

    @torch.no_grad()
    def _class_means(self, clean: CleanImages) -> Tensor:
        sums = torch.zeros((), device=self.labels.device)
        for rows in clean.batches():
            features, _ = self.model.features_and_logits(clean.read(rows))
            sums = sums + F.one_hot(self.labels[rows], self.model.classes).T.to(features) @ features
        classes, sizes = self.labels.unique(return_counts=True)
        means: Tensor = sums[classes] / sizes[:, None]
        return means

    @torch.enable_grad()
    def _warm_up(self, clean: CleanImages, steps: int, lr: float) -> None:
        with Progress("Warming up", steps * clean.batch_size) as progress:
            for step in range(steps):
                for group in self.optimiser.param_groups:
                    group["lr"] = lr * (step + 1) / steps
                x = clean.read(clean.draw())
                self.learn(symmetric_cross_entropy(self.model(x), self.student(x)).mean())
                progress.advance(clean.batch_size)

    def _student_sees(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Features and logits. Source-free, it needs no features, and so no head that dtape can find."""
        return self.student.features_and_logits(x) if self.clean else (x.new_empty(0), self.student(x))

    def _pull_to_source(self, features: Tensor, augmented: Tensor) -> Tensor:
        nearest = (features.detach() @ F.normalize(self.prototypes).T).argmax(1)
        views = torch.stack([self.prototypes[nearest], features, augmented])
        return contrastive_loss(self.projector(views), self.temperature)

    def _replay(self, clean: CleanImages) -> None:
        """Its gradient joins the step's."""
        rows = clean.draw()
        (self.replay * F.cross_entropy(self.student(clean.read(rows)), self.labels[rows])).backward()

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        target: Tensor = self.model(x)
        if self.is_learning and self.clean and self.replay:
            self._replay(self.clean)
        features, logits = self._student_sees(x)
        if self.is_learning:
            augmented_features, augmented = self._student_sees(augment(x))
            loss = symmetric_cross_entropy(target, torch.stack([logits, augmented])).mean()
            if self.clean:
                loss = loss + self._pull_to_source(features, augmented_features)
            self.learn(loss)
        return (target + logits) / 2
