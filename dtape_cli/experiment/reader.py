"""Reading a stream's batches, a few at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.pixels import KEY_TYPE, Keys, Pixels, Rows, allocate
from dtape_cli.experiment.streams import Stream


class Batch(NamedTuple):
    block: int
    number: int  # within its block
    is_last: bool
    places: Rows  # among all of the stream's images, with its segments end to end


@dataclass
class Reader:
    dataset: Dataset
    stream: Stream
    labels: Rows | None

    def batches(self, start: tuple[int, int] = (0, 0)) -> Iterator[Batch]:
        """From this block and batch on."""
        count = len(self.dataset)
        for index in range(start[0], len(self.stream.blocks)):
            block = self.stream.blocks[index]
            batches = self.stream.batches(block, count, self.labels)
            for number in range(start[1] if index == start[0] else 0, len(batches)):
                places = batches[number] + block.segments.start * count
                yield Batch(index, number, number == len(batches) - 1, places)

    def chunks(self, start: tuple[int, int]) -> Iterator[list[Batch]]:
        """Small batches are read and projected together."""
        chunk: list[Batch] = []
        for batch in self.batches(start):
            chunk.append(batch)
            if batch.is_last or len(chunk) * self.stream.batch_size >= self.dataset.chunk_length:
                yield chunk
                chunk = []

    def _by_segment(self, places: Rows) -> Iterator[tuple[Rows, Shift, Rows]]:
        segments, positions = np.divmod(places, len(self.dataset))
        for number in np.unique(segments):
            which = np.flatnonzero(segments == number)
            yield which, self.stream.segments[number].shift, positions[which]

    def keys(self, places: Rows) -> Keys:
        keys = np.empty(len(places), KEY_TYPE)
        for which, shift, positions in self._by_segment(places):
            keys[which] = self.dataset.keys(shift, positions)
        return keys

    def pixels(self, places: Rows) -> Pixels:
        pixels = allocate(len(places), self.dataset.size, self.dataset.source.name)
        for which, shift, positions in self._by_segment(places):
            pixels[which] = self.dataset.read(shift, positions)
        return pixels

    def read(self, chunk: list[Batch]) -> tuple[Pixels, Keys]:
        places = np.concatenate([batch.places for batch in chunk])
        return self.pixels(places), self.keys(places)
