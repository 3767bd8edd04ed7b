"""Gathering projections into shards, and writing them while the next ones are computed."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dtape_cli.cache.keys import Keys, Recipe
from dtape_cli.cache.shards import write_shard
from dtape_cli.datasets.pixels import Pixels
from dtape_cli.interruption import deferred_interrupts, save_interval

SHARD_BYTES = 32_000_000


class ShardWriter:
    """A shard is bounded in time and in size. Leaving the block for any reason stores what is in hand."""

    def __init__(self, folder: Path, recipe: Recipe, precision: str, diffusion: str) -> None:
        self._header = (folder, recipe, precision, diffusion)
        self._batches: list[tuple[Keys, Pixels]] = []
        self._opened = time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[Path] | None = None

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        with deferred_interrupts(), self._thread:
            self._flush()
            self._wait()

    def add(self, keys: Keys, images: Pixels) -> None:
        self._batches.append((keys, images))
        if self._writing is not None and self._writing.done():
            self._wait()  # a failed write stops the job now
        is_full = len(self._batches) * self._batches[0][1].nbytes >= SHARD_BYTES
        if is_full or time.monotonic() - self._opened >= save_interval():
            with deferred_interrupts():
                self._flush()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _flush(self) -> None:
        self._wait()
        if self._batches:
            keys, images = (np.concatenate(parts) for parts in zip(*self._batches, strict=True))
            self._writing = self._thread.submit(write_shard, *self._header, keys, images)
        self._batches, self._opened = [], time.monotonic()
