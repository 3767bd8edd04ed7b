"""What a method is."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.diffusion.settings import Sampler


class Method(nn.Module):
    """Gets its own copy of the classifier: frozen, in eval mode, and on the device.

    Keyword arguments of `__init__` that have defaults are the method's options.
    """

    projections: ClassVar[Sequence[Sampler]] = ()  # the views that it needs
    adapts: ClassVar[bool] = True  # whether its health is worth watching
    prefers_bf16: ClassVar[bool] = False  # whether it costs enough for the small loss of precision to pay

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model  # the network that --save-model writes

    def forward(self, x: Tensor, views: Sequence[Tensor]) -> Tensor:
        """Return logits for the images `x`, and learn from them. `views` are their projections."""
        raise NotImplementedError
