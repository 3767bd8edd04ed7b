"""What every kind of data offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dtape_cli.datasets.pixels import WHOLE, Framing, Pixels, Rows


class Shift(NamedTuple):
    """One corruption at one severity. Plain data has neither."""

    corruption: str | None = None
    severity: int | None = None


class Source(ABC):
    """Images as they lie on disk. In a benchmark, every shift shows the same pictures in the same rows."""

    name: str
    count: int
    labels: Rows | None = None
    paths: Sequence[str] | None = None
    class_folders: Sequence[str] | None = None  # where set, `labels` index these and not a model's outputs
    class_count: int | None = None  # where the data itself states it
    corruptions: Sequence[str] = ()
    severities: Sequence[int] = ()
    clean: Path | None = None
    is_official_cifar10c = False
    is_like_cifar = False  # a benchmark with the classes of CIFAR-10 or CIFAR-100, as far as it shows
    is_public = False  # pictures that are not the user's own

    @abstractmethod
    def read(self, shift: Shift, rows: Rows, size: int, framing: Framing = WHOLE) -> Pixels: ...

    @abstractmethod
    def own_size(self) -> int | None:
        """The side of the pictures, if all are square and alike."""

    def has(self, shift: Shift) -> bool:
        return True

    def classes_are_mixed(self) -> bool:
        """Whether the labels show that neighbouring images are of one class little more often than by chance."""
        if self.labels is None or self.class_folders is not None or self.count < 2:
            return False
        chance = float(((np.unique(self.labels, return_counts=True)[1] / self.count) ** 2).sum())
        return bool((self.labels[1:] == self.labels[:-1]).mean() <= chance + (1 - chance) / 3)


@dataclass
class Dataset:
    """The images of a source that a command works on, at one size."""

    source: Source
    size: int
    limit: int | None = None
    shuffle: bool | None = None  # None: yes, except for a benchmark whose classes are already mixed
    framing: Framing = WHOLE

    @cached_property
    def shuffled(self) -> bool:
        if self.shuffle is not None:
            return self.shuffle
        return not (self.source.corruptions and self.source.classes_are_mixed())

    @cached_property
    def rows(self) -> Rows:
        """In file order. The choice ignores --seed, so that runs over many seeds share one set of projections."""
        in_order = self.shuffle is False or (self.source.corruptions and self.source.classes_are_mixed())
        rows = np.arange(self.source.count) if in_order else np.random.RandomState(0).permutation(self.source.count)
        return np.sort(rows[: self.limit])

    @cached_property
    def _plain_pixels(self) -> Pixels:
        return self.source.read(Shift(), self.rows, self.size, self.framing)

    def pixels(self, shift: Shift) -> Pixels:
        return self.source.read(shift, self.rows, self.size, self.framing) if shift.corruption else self._plain_pixels

    def sets(self, shifts: Sequence[Shift]) -> Iterator[Pixels]:
        """The images of each distinct shift, one set at a time."""
        return (self.pixels(shift) for shift in dict.fromkeys(shifts))
