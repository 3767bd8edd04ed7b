"""DDA (Gao et al., 2023): the frozen classifier's probabilities, averaged over an image and its projection."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dtape_cli.diffusion.settings import Fast
from dtape_cli.methods.base import Method


class DdaEnsemble(Method):
    state = ()
    projections = (Fast(),)

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        logits: Tensor = self.model(x)
        if not self.model.use_bf16:
            self.frozen_logits = logits
        return torch.logaddexp(logits.log_softmax(1), self.model(views[0]).log_softmax(1))
