"""The images of a source that a command works on: read a part at a time, and named by their content."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import PIL
from numpy.typing import NDArray

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.pictures import UnreadableError
from dtape_cli.datasets.pixels import KEY_TYPE, WHOLE, Framing, Keys, Pixels, Rows, allocate, image_keys
from dtape_cli.datasets.prefetching import prefetched
from dtape_cli.datasets.stamps import KeyMemory
from dtape_cli.digests import digest_of
from dtape_cli.errors import UserError
from dtape_cli.progress import log

CHUNK_BYTES = 3_072_000  # read at once: 1,000 images of 32 pixels, or 20 of 224
SAMPLE_IMAGES = 32
UNKNOWN, UNREADABLE = b"", b"unreadable"  # as keys
MOST_UNREADABLE = 0.1  # of the images


@dataclass
class Dataset:
    """A position counts among `rows`. Inside a `with` block, the keys that come to light are kept for later runs."""

    source: Source
    size: int
    limit: int | None = None
    shuffle: bool | None = None  # None: yes, except for a benchmark or a list whose classes are already mixed
    framing: Framing = WHOLE
    memory: Path | None = None  # the folder of remembered keys
    passes_over_unreadable: bool = False

    def __post_init__(self) -> None:
        self._keys: dict[Shift, Keys] = {}  # by row of the source
        self._unsaved: dict[Shift, list[tuple[Keys, Keys]]] = {}
        self._recalled: set[Shift] = set()
        self._sample: dict[tuple[Shift, int], Pixels] = {}

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.save_keys()

    @cached_property
    def _has_fair_order(self) -> bool:
        return bool(self.source.corruptions or self.source.is_listed) and self.source.classes_are_mixed()

    @cached_property
    def shuffled(self) -> bool:
        return not self._has_fair_order if self.shuffle is None else self.shuffle

    @cached_property
    def rows(self) -> Rows:
        """In file order. The choice ignores the seed, so that runs over many seeds share one set of projections."""
        if self.shuffle is False or self._has_fair_order:
            return np.arange(self.source.count)[: self.limit]
        return np.sort(np.random.RandomState(0).permutation(self.source.count)[: self.limit])

    def with_rows(self, rows: Rows) -> "Dataset":
        """It shares what is known of the images."""
        other = copy.copy(self)
        other.rows, other._recalled = rows, set()
        return other

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def chunk_length(self) -> int:
        return max(8, CHUNK_BYTES // (3 * self.size**2))

    def chunks(self, positions: Rows | None = None) -> Iterator[Rows]:
        """These positions, or all, in parts that are cheap to hold."""
        positions = np.arange(len(self)) if positions is None else positions
        for start in range(0, len(positions), self.chunk_length):
            yield positions[start : start + self.chunk_length]

    def _keys_of(self, shift: Shift) -> Keys:
        if shift not in self._keys:
            self._keys[shift] = np.zeros(self.source.count, KEY_TYPE)
        return self._keys[shift]

    def _pass_over(self, shift: Shift, row: int, error: UnreadableError) -> None:
        keys = self._keys_of(shift)
        if keys[row] == UNREADABLE:
            return
        keys[row] = UNREADABLE
        count = int((keys == UNREADABLE).sum())
        if count == len(self) or count > max(1, MOST_UNREADABLE * len(self)):
            raise UserError(f"{error} That makes {count:,} of {len(self):,} images, too many to pass over.") from error
        log.warning(f"Passed over: {error}")

    def _decode(self, shift: Shift, rows: Rows) -> Pixels:
        stamps = self.source.stamps(shift, rows) if self.memory else None  # first, in case a file changes meanwhile
        try:
            pixels = self.source.read(shift, rows, self.size, self.framing)
        except UnreadableError as error:
            if not self.passes_over_unreadable:
                raise
            if len(rows) > 1:
                return np.concatenate([self._decode(shift, one) for one in rows[:, None]])
            self._pass_over(shift, int(rows[0]), error)
            return np.zeros((1, self.size, self.size, 3), np.uint8)
        keys = image_keys(pixels)
        self._keys_of(shift)[rows] = keys
        if stamps is not None and self.source.stamps(shift, rows[:0]) is not None:  # reading may show that none hold
            self._unsaved.setdefault(shift, []).append((stamps, keys))
        return pixels

    def is_readable(self, shift: Shift, positions: Rows) -> NDArray[np.bool_]:
        """The others are read as black pictures."""
        return np.asarray(self.keys(shift, positions) != UNREADABLE)

    def read(self, shift: Shift, positions: Rows) -> Pixels:
        rows = self.rows[positions]
        is_held = np.array([(shift, row) in self._sample for row in rows.tolist()], bool)
        if not is_held.any():
            return self._decode(shift, rows)
        pixels = allocate(len(rows), self.size, self.source.name)
        pixels[is_held] = [self._sample[shift, row] for row in rows[is_held].tolist()]
        if not is_held.all():
            pixels[~is_held] = self._decode(shift, rows[~is_held])
        return pixels

    def stream(self, shift: Shift, positions: Rows | None = None) -> Iterator[Pixels]:
        """These positions, or all, a chunk at a time."""
        with prefetched(partial(self.read, shift), self.chunks(positions)) as chunks:
            for _, pixels in chunks:
                yield pixels

    @property
    def sample_positions(self) -> Rows:
        return np.unique(np.linspace(0, len(self) - 1, SAMPLE_IMAGES).astype(np.int64))

    def sample(self, shift: Shift) -> Pixels:
        """A few images from all over. They are held, so that they are not decoded again."""
        pixels = self.read(shift, self.sample_positions)
        for row, image in zip(self.rows[self.sample_positions].tolist(), pixels, strict=True):
            self._sample[shift, row] = image
        return pixels[self.is_readable(shift, self.sample_positions)]

    def _memory_of(self, shift: Shift) -> KeyMemory | None:
        """Another version of Pillow may decode a file otherwise."""
        if self.memory is None:
            return None
        name = digest_of([self.source.name, shift, self.size, asdict(self.framing), PIL.__version__])
        return KeyMemory(self.memory / f"{name[:32]}.keys")

    def known_keys(self, shift: Shift) -> Keys:
        """Of every position, and UNKNOWN where only decoding would tell."""
        keys = self._keys_of(shift)
        rows = self.rows[keys[self.rows] == UNKNOWN]
        if len(rows) and shift not in self._recalled:
            self._recalled.add(shift)
            memory = self._memory_of(shift)
            stamps = self.source.stamps(shift, rows) if memory else None
            if memory and stamps is not None:
                keys[rows] = memory.recall(stamps)
        return keys[self.rows]

    def keys(self, shift: Shift, positions: Rows | None = None) -> Keys:
        positions = np.arange(len(self)) if positions is None else positions
        keys, rows = self._keys_of(shift), self.rows[positions]
        if (keys[rows] == UNKNOWN).any():
            is_unknown = self.known_keys(shift)[positions] == UNKNOWN
            for chunk in self.chunks(positions[is_unknown]):
                self.read(shift, chunk)
        return keys[rows]

    def save_keys(self) -> None:
        for shift in list(self._unsaved):
            stamps, keys = map(np.concatenate, zip(*self._unsaved.pop(shift), strict=True))
            if memory := self._memory_of(shift):
                memory.remember(stamps, keys, most=2 * self.source.count)
