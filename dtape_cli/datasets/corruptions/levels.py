"""A severity, at CIFAR-10-C's strength for small images and at ImageNet-C's for large ones."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from dtape_cli.datasets.pixels import Framing

IMAGENET_C_FRAMING = Framing(224 / 256, "bilinear")

Setting = TypeVar("Setting")


class Level(NamedTuple):
    severity: int
    is_large: bool

    def pick(self, small: Sequence[Setting], large: Sequence[Setting]) -> Setting:
        return (large if self.is_large else small)[self.severity - 1]
