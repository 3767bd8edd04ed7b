"""What every kind of data offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dtape_cli.datasets.pixels import WHOLE, Framing, Keys, Pixels, Rows


class Shift(NamedTuple):
    """One corruption at one severity. Plain data has neither."""

    corruption: str | None = None
    severity: int | None = None


class Source(ABC):
    """Images as they lie on disk. In a benchmark, every shift shows the same pictures in the same rows."""

    name: str
    count: int
    labels: Rows | None = None
    class_folders: Sequence[str] | None = None  # where set, `labels` index these and not a model's outputs
    class_count: int | None = None  # where the data itself states it
    corruptions: Sequence[str] = ()
    severities: Sequence[int] = ()
    clean: Path | None = None
    has_files = False  # one for each image
    is_listed = False  # the user gave the files, and their order
    is_official_cifar10c = False
    is_like_cifar = False  # a benchmark with the classes of CIFAR-10 or CIFAR-100, as far as it shows
    is_public = False  # pictures that are not the user's own

    @abstractmethod
    def read(self, shift: Shift, rows: Rows, size: int, framing: Framing = WHOLE) -> Pixels: ...

    @abstractmethod
    def own_size(self) -> int | None:
        """The side of the pictures, if they are square and alike."""

    def paths(self, shift: Shift) -> Sequence[str] | None:
        """Of each image's file, relative to the shift's folder."""
        return None

    def stamps(self, shift: Shift, rows: Rows) -> Keys | None:
        """Names for the images, found without decoding, that change whenever their files do."""
        return None

    def is_like_imagenet_c(self) -> bool:
        """Whether AlexNet's errors on that benchmark are a fair yardstick."""
        return False

    def has(self, shift: Shift) -> bool:
        return True

    def require(self, shift: Shift) -> None:
        """Fail now if this shift is missing or incomplete, and not when the stream gets there."""
        return

    def classes_are_mixed(self) -> bool:
        """Whether the labels show that neighbouring images are of one class little more often than by chance."""
        is_sorted = self.class_folders is not None and not self.is_listed
        if self.labels is None or is_sorted or self.count < 2:
            return False
        chance = float(((np.unique(self.labels, return_counts=True)[1] / self.count) ** 2).sum())
        return bool((self.labels[1:] == self.labels[:-1]).mean() <= chance + (1 - chance) / 3)
