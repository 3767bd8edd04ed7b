"""A control: D-TAPE's ensemble and batch statistics, without its learning."""

from collections.abc import Sequence

from torch import Tensor

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.diffusion.settings import Fast
from dtape_cli.methods.bn import Bn
from dtape_cli.methods.ensembling import Ensemble


class BnEnsemble(Bn):
    state = ()
    projections = (Fast(),)

    def __init__(self, model: Classifier, conditional: bool = True, averaging: bool = True) -> None:
        super().__init__(model)
        self.ensemble = Ensemble(conditional, averaging)

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        logits = self.model(x), self.model(views[0])
        return self.ensemble(*logits, self.ensemble.keeps_original(*logits))
