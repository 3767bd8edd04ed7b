"""D-TAPE (Raman et al., 2023): a mean teacher on the ensemble of each image and its projection."""

from collections.abc import Sequence

from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.diffusion.settings import Fast
from dtape_cli.methods.augmentation import augment
from dtape_cli.methods.ensembling import Ensemble
from dtape_cli.methods.losses import cross_entropy
from dtape_cli.methods.mean_teacher import MeanTeacher
from dtape_cli.methods.ranges import Amount, Count, Share


class Dtape(MeanTeacher):
    state = ("model", "student", "optimiser")
    projections = (Fast(),)
    passes_kept = 2

    def __init__(
        self,
        model: Classifier,
        lr: Amount = 1e-3,
        momentum: Share = 0.999,
        conditional: bool = True,
        averaging: bool = True,
        augmentations: Count = 0,  # this and `restore` are in the authors' code, and not in the paper
        threshold: Share = 0.92,
        restore: Share = 0.0,
    ) -> None:
        super().__init__(model, lr, momentum, augmentations, threshold, restore)
        self.ensemble = Ensemble(conditional, averaging)

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        projected = views[0]
        of_original, of_projected = self.teach([x, projected])
        keep = self.ensemble.keeps_original(of_original, of_projected)
        target = self.ensemble(of_original, of_projected, keep)
        if not self.is_learning:
            return target

        def half_of_loss(original: Tensor, projection: Tensor) -> Tensor:
            logits = self.ensemble(self.student(original), self.student(projection), keep)
            return cross_entropy(target, logits).mean() / 2

        half_of_loss(x, projected).backward()  # now, so that two forwards are in memory and not four
        self.learn(half_of_loss(augment(x), augment(projected)))
        return target
