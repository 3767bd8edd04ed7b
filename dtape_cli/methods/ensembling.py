"""The paper's ensemble g of an image and its projection."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dtape_cli.methods.losses import confidence


@dataclass(frozen=True)
class Ensemble:
    """The switches are those of Table 3. With neither, the projection stands alone."""

    conditional: bool = True
    averaging: bool = True

    def keeps_original(self, original: Tensor, projected: Tensor) -> Tensor:
        return ((confidence(original) > confidence(projected)) & self.conditional)[:, None]

    def __call__(self, original: Tensor, projected: Tensor, keep: Tensor) -> Tensor:
        return torch.where(keep, original, (original + projected) / 2 if self.averaging else projected)
