"""Images of the source domain, for the baselines that use some."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dtape_cli.classifiers.statistics import FEW_IMAGES
from dtape_cli.errors import UserError
from dtape_cli.methods.draws import generator


@dataclass
class CleanImages:
    read: Callable[[Tensor], Tensor]  # from rows to images, on the classifier's device
    count: int
    labels: Tensor | None
    digest: str
    batch_size: int

    def __post_init__(self) -> None:
        self.batch_size = max(self.batch_size, FEW_IMAGES)
        if self.count < 2:
            raise UserError("One clean image has no statistics. Give `clean` more.")

    def batches(self, most: int | None = None) -> Sequence[Tensor]:
        """The rows of so many images, drawn at random, in batches of like size."""
        rows = torch.randperm(self.count, generator=generator())[:most]
        return rows.tensor_split(math.ceil(len(rows) / self.batch_size))

    def draw(self) -> Tensor:
        """The rows of one batch."""
        return self.batches(self.batch_size)[0]
