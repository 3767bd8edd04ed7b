"""The classifier as it is."""

from collections.abc import Sequence

from torch import Tensor

from dtape_cli.methods.base import Method


class Frozen(Method):
    state = ()
    adapts = False

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        logits: Tensor = self.model(x)
        return logits
