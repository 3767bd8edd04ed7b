"""What a job has to project: counting it with as little decoding as possible, announcing it, and doing it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtape_cli.cache.projections import Projections, first_of_each
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.dataset import UNKNOWN, UNREADABLE, Dataset
from dtape_cli.datasets.pixels import Keys, Rows
from dtape_cli.datasets.prefetching import prefetched
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.limits import free_disk, require_disk
from dtape_cli.progress import Progress, describe_duration, log

LONG_JOB_SECONDS = 3600


class Part(NamedTuple):
    """One of several workers' shares. It goes by content, so workers need not agree on what is cached."""

    number: int = 0
    of: int = 1

    def split(self, inner: "Part") -> "Part":
        return Part(self.number + self.of * inner.number, self.of * inner.of)

    def owns(self, keys: Keys) -> NDArray[np.bool_]:
        return np.asarray(keys.view("<u8")[::2] % self.of == self.number)


@dataclass
class Plan:
    projections: Projections
    dataset: Dataset
    shifts: Sequence[Shift]
    samplers: Sequence[Sampler]
    part: Part = field(default_factory=Part)

    def __post_init__(self) -> None:
        self.shifts = list(dict.fromkeys(self.shifts))

    def _is_own(self, keys: Keys) -> NDArray[np.bool_]:
        return np.asarray(self.part.owns(keys) & (keys != UNREADABLE))

    def _lacks(self, sampler: Sampler, keys: Keys) -> NDArray[np.bool_]:
        return self._is_own(keys) & ~self.projections.store(sampler).holds(keys)

    def _count(self, keys_of: Callable[[Shift], Keys]) -> tuple[dict[Sampler, int], int]:
        """What each sampler surely lacks, and the images of which that is not known."""
        missing, unknown = dict.fromkeys(self.samplers, 0), 0
        for shift in self.shifts if missing else ():
            keys = keys_of(shift)
            known = np.unique(keys[keys != UNKNOWN])
            unknown += int((keys == UNKNOWN).sum())
            for sampler in missing:
                missing[sampler] += int(self._lacks(sampler, known).sum())
        return missing, -(-unknown // self.part.of)

    def missing(self) -> dict[Sampler, int]:
        """Exactly, which takes decoding the images whose keys are not remembered."""
        return self._count(self.dataset.keys)[0]

    def seconds(self, missing: dict[Sampler, int]) -> float:
        backend, size = self.projections.projector.backend, self.dataset.size
        return sum(count * backend(s).seconds_an_image(s, size) for s, count in missing.items() if count)

    def _bytes(self, missing: dict[Sampler, int]) -> int:
        return sum(missing.values()) * 3 * self.dataset.size**2

    def _at_most(self) -> tuple[dict[Sampler, int], bool]:
        """What may be missing, and whether that is exact. Files are decoded for this only where much depends on it."""
        projections = self.projections
        surely, unknown = self._count(self.dataset.known_keys)
        at_most = {sampler: count + unknown for sampler, count in surely.items()}
        if not unknown or not any(len(projections.store(sampler).index) for sampler in self.samplers):
            return at_most, True
        assert projections.folder is not None
        lacks_weights = any(sampler.passes for sampler in self.samplers) and projections.identity.is_from_shards
        if lacks_weights or not projections.may_project or not self.dataset.source.has_files:
            return self.missing(), True
        if self.seconds(at_most) > LONG_JOB_SECONDS or self._bytes(at_most) > free_disk(projections.folder):
            return self.missing(), True
        return at_most, False

    def announce(self, confirm_long_job: Callable[[], None] = lambda: None) -> int:
        """Refuse what cannot be done, and say how long the rest takes. Returns the most projections that it takes."""
        projections = self.projections
        counts, is_exact = self._at_most()
        missing = {sampler: count for sampler, count in counts.items() if count}
        if not missing:
            return 0
        for sampler, count in missing.items() if is_exact else ():
            projections.require_permission(sampler, count)
        if any(sampler.passes for sampler in missing) and projections.identity.is_from_shards:
            projections.trust_weights_alone()
            return self.announce(confirm_long_job)

        assert projections.folder is not None
        total, seconds = sum(missing.values()), self.seconds(missing)
        require_disk(self._bytes(missing), projections.folder, f"Caching {total:,} projections")
        amount = f"{total:,}" if is_exact else f"up to {total:,}"
        log.info(f"Projecting {amount} images, which takes roughly {describe_duration(seconds)}.")
        if seconds > LONG_JOB_SECONDS:
            is_slow = any(sampler.passes > 1 for sampler in missing)
            faster = "`sampler=fast` (one pass an image), a GPU" if is_slow else "A GPU, `shard`"
            log.warning(f"This job takes hours or more. {faster} or `limit` would be faster.")
            confirm_long_job()
        for sampler, count in missing.items():
            projections.projector.backend(sampler).compile(sampler, count, projections.projector.compile)
        return total

    def _chunks_to_read(self) -> Iterator[tuple[Shift, Rows]]:
        for shift in self.shifts:
            keys = self.dataset.known_keys(shift)
            is_needed = keys == UNKNOWN
            for sampler in self.samplers:
                is_needed |= self._lacks(sampler, keys)
            for positions in self.dataset.chunks(np.flatnonzero(is_needed)):
                yield shift, positions

    def fill(self, total: int) -> None:
        """Project all that is missing, in one pass over the images. `total` is what `announce` gave."""
        projections, dataset = self.projections, self.dataset
        if not total:
            return
        reading = prefetched(lambda chunk: dataset.read(*chunk), self._chunks_to_read())
        with dataset, projections, Progress("Projecting", total) as progress, reading as chunks:
            for (shift, positions), pixels in chunks:
                keys = dataset.keys(shift, positions)
                for sampler in self.samplers:
                    projections.store(sampler).index.refresh()
                    rows = np.flatnonzero(self._lacks(sampler, keys))
                    rows = rows[first_of_each(keys[rows])[0]]
                    for images in projections.compute(sampler, pixels[rows], keys[rows]) if len(rows) else ():
                        progress.advance(len(images))

    def own_images(self) -> int:
        return sum(int(self._is_own(self.dataset.keys(shift)).sum()) for shift in self.shifts if self.samplers)
