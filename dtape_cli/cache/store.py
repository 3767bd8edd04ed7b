"""One recipe's map from keys to pixels: the shards on disk, and what is being gathered for the next one."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dtape_cli.cache.index import Index
from dtape_cli.cache.shards import write_shard
from dtape_cli.datasets.pixels import KEY_TYPE, Keys, Pixels
from dtape_cli.interruption import deferred_interrupts, save_interval

SHARD_BYTES = 32_000_000


class Store:
    """A shard is written when it is full, or has waited a while and holds `least` images; and by `flush`."""

    def __init__(self, index: Index, diffusion: str, least: int = 1) -> None:
        self.index, self._diffusion, self._least = index, diffusion, least
        self._gathered: dict[bytes, Pixels] = {}
        self._kind = ("", 0)  # the precision and the size of those, since a shard has one of each
        self._gathering_since = 0.0
        self._in_flight: dict[bytes, Pixels] = {}
        self._writing: Future[Path] | None = None

    def _unwritten(self, key: bytes) -> Pixels | None:
        return self._gathered.get(key, self._in_flight.get(key))

    def holds(self, keys: Keys) -> NDArray[np.bool_]:
        is_held = self.index.holds(keys)
        if self._gathered or self._in_flight:
            is_held |= [self._unwritten(key) is not None for key in keys.tolist()]
        return is_held

    def read_into(self, images: Pixels, keys: Keys) -> NDArray[np.bool_]:
        """Marks the images that it filled in."""
        is_found = self.index.read_into(images, keys)
        for place in np.flatnonzero(~is_found):
            if (image := self._unwritten(bytes(keys[place]))) is not None:
                images[place], is_found[place] = image, True
        return is_found

    def add(self, keys: Keys, images: Pixels, precision: str) -> None:
        if self._kind != (precision, images.shape[1]):
            self.flush()
            self._kind = (precision, images.shape[1])
        if not self._gathered:
            self._gathering_since = time.monotonic()
        self._gathered.update(zip(keys.tolist(), images, strict=True))
        if self._writing is not None and self._writing.done():
            self._wait()  # a failed write stops the job now
        is_full = len(self._gathered) * images[0].nbytes >= SHARD_BYTES
        is_due = len(self._gathered) >= self._least and time.monotonic() - self._gathering_since >= save_interval()
        if is_full or is_due:
            with deferred_interrupts():
                self._wait()
                self._in_flight, self._gathered = self._gathered, {}
                thread = ThreadPoolExecutor(1)  # the next projections need not wait for the disk
                self._writing = thread.submit(self._write, self._in_flight, precision)
                thread.shutdown(wait=False)

    def _write(self, images: dict[bytes, Pixels], precision: str) -> Path:
        keys, pixels = np.array(list(images), KEY_TYPE), np.stack(list(images.values()))
        return write_shard(self.index.folder, self.index.recipe, precision, self._diffusion, keys, pixels)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            self._in_flight = {}
            writing.result()
            self.index.refresh()

    def flush(self) -> None:
        with deferred_interrupts():
            self._wait()
            gathered, self._gathered = self._gathered, {}
            if gathered:
                self._write(gathered, self._kind[0])
                self.index.refresh()
