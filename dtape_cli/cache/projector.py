"""Projections on demand: from the cache where it has them, and from the UNet where it does not.

torch is imported only when something has to be computed, which keeps a warm run quick.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtape_cli.cache.index import Index
from dtape_cli.cache.keys import Keys, image_keys, make_recipe
from dtape_cli.cache.shards import readable_shards, shard_paths
from dtape_cli.cache.writer import ShardWriter
from dtape_cli.datasets.pixels import Pixels, Rows
from dtape_cli.diffusion.checkpoint import DiffusionCheckpoint, find_checkpoint, obtain_checkpoint
from dtape_cli.diffusion.settings import DEFAULT_DIFFUSION, Sampler
from dtape_cli.errors import UserError
from dtape_cli.files import require_writable
from dtape_cli.limits import require_disk
from dtape_cli.progress import Progress, describe_duration, log

if TYPE_CHECKING:
    from dtape_cli.diffusion.engine import Engine

LONG_JOB_SECONDS = 3600
ImageSets = Callable[[], Iterable[Pixels]]  # called for each pass over them, so that one set is in memory at a time


class Part(NamedTuple):
    """One of several workers' shares. It goes by content, so workers need not agree on what is cached."""

    number: int = 0
    of: int = 1

    def split(self, inner: "Part") -> "Part":
        return Part(self.number + self.of * inner.number, self.of * inner.of)

    def owns(self, keys: Keys) -> NDArray[np.bool_]:
        return np.asarray(keys.view("<u8")[::2] % self.of == self.number)


class Identity(NamedTuple):
    digest: str
    size: int


@dataclass
class Projector:
    folder: Path
    engines: Path | None = None
    diffusion: str = DEFAULT_DIFFUSION
    seed: int = 0
    precision: str | None = None
    device: str = "auto"
    batch_size: int | None = None
    compile: bool | None = None
    part: Part = field(default_factory=Part)
    verify: bool = False
    may_project: bool = True
    is_stream: bool = False  # images arrive a batch at a time, and their number is unknown
    confirm_long_job: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.projected, self.seconds = 0, 0.0
        self._indexes: dict[tuple[Sampler, str | None], Index] = {}
        self._engines: dict[tuple[bool, str], Engine] = {}
        self._stream_images = 0

    @cached_property
    def checkpoint(self) -> DiffusionCheckpoint:
        checkpoint = obtain_checkpoint(self.diffusion)
        self.identity = Identity(checkpoint.digest, checkpoint.size)  # overrules what old shards said of the name
        return checkpoint

    @cached_property
    def identity(self) -> Identity:
        """From the weights if they are on this machine, else from shards made with a model of that name."""
        if find_checkpoint(self.diffusion) is None:
            shards = readable_shards(shard_paths(self.folder))
            known = {Identity(s.recipe["denoiser"], s.size) for s in shards if s.diffusion == self.diffusion}
            if len(known) == 1:
                return known.pop()
        return Identity(self.checkpoint.digest, self.checkpoint.size)

    def index(self, sampler: Sampler) -> Index:
        digest = self.identity.digest if sampler.passes else None
        if (sampler, digest) not in self._indexes:
            recipe = make_recipe(sampler, digest, self.seed if sampler.passes else 0)
            self._indexes[sampler, digest] = Index(self.folder, recipe, self.precision, self.verify)
        return self._indexes[sampler, digest]

    def _missing_rows(self, sampler: Sampler, keys: Keys) -> Rows:
        index = self.index(sampler)
        index.refresh()
        rows = np.flatnonzero(self.part.owns(keys) & ~index.holds(keys))
        return rows[np.sort(np.unique(keys[rows], return_index=True)[1])]

    def count_missing(self, samplers: Sequence[Sampler], sets: ImageSets) -> tuple[int, dict[Sampler, int], int]:
        """This worker's images, how many of them each sampler lacks, and the images' size."""
        mine, everyones, size, missing = 0, 0, 0, dict.fromkeys(samplers, 0)
        for pixels in sets():
            keys, size = image_keys(pixels), pixels.shape[1]
            mine, everyones = mine + int(self.part.owns(keys).sum()), everyones + len(keys)
            for sampler in missing:
                missing[sampler] += len(self._missing_rows(sampler, keys))
        self._stream_images = everyones
        return mine, missing, size

    def estimate_seconds(self, missing: dict[Sampler, int], size: int) -> float:
        from dtape_cli.devices import choose_device
        from dtape_cli.diffusion.engine import estimate_seconds

        device = choose_device(self.device)
        return sum(estimate_seconds(s, n, size, device, self._precision_for(s)) for s, n in missing.items() if n)

    def ensure(self, samplers: Sequence[Sampler], sets: ImageSets) -> int:
        """Project what the cache lacks, after saying how long that takes. Returns the projections now at hand."""
        images, missing, size = self.count_missing(samplers, sets)
        lacking = {sampler: count for sampler, count in missing.items() if count}
        if not lacking:
            return images * len(missing)
        self._require_permission(lacking)
        if any(sampler.passes for sampler in lacking) and self.identity.digest != self.checkpoint.digest:
            return self.ensure(samplers, sets)

        total, seconds = sum(lacking.values()), self.estimate_seconds(lacking, size)
        require_disk(total * size * size * 3, self.folder, f"Caching {total:,} projections")
        log.info(f"Projecting {total:,} images, which takes roughly {describe_duration(seconds)}.")
        if seconds > LONG_JOB_SECONDS:
            slow = any(sampler.passes > 1 for sampler in lacking)
            faster = "--sampler fast (one pass an image), a GPU or --limit" if slow else "A GPU, --shard or --limit"
            log.warning(f"This job takes hours or more. {faster} would be faster.")
            self.confirm_long_job()
        for sampler, count in lacking.items():
            self._fill(sampler, sets, count)
        return images * len(missing)

    def read(self, sampler: Sampler, pixels: Pixels) -> Pixels:
        """The projections of these images. Any that prove damaged are computed again."""
        keys = image_keys(pixels)
        for _ in range(3):
            if (images := self.index(sampler).read(keys)) is not None:
                return images
            if count := len(self._missing_rows(sampler, keys)):
                self._require_permission({sampler: count})
                self._fill(sampler, lambda: [pixels], count)
        raise UserError(f"Shards in {self.folder} keep failing as soon as they are written. Check that disk.")

    def _require_permission(self, lacking: dict[Sampler, int]) -> None:
        if not self.may_project:
            sampler, count = next(iter(lacking.items()))
            raise UserError(
                f"The cache lacks {count:,} projections by {sampler.label}. Run `dtape project` with the same data, "
                "setting and method, or leave out --no-project."
            )
        require_writable(self.folder)

    def _precision_for(self, sampler: Sampler) -> str:
        from dtape_cli.devices import choose_device
        from dtape_cli.diffusion.precision import choose_precision

        images = None if self.is_stream else self._stream_images
        return choose_precision(self.precision, choose_device(self.device), sampler, images)

    def _engine_for(self, sampler: Sampler, count: int) -> "Engine":
        from dtape_cli.devices import choose_device
        from dtape_cli.diffusion.engine import WORTH_COMPILING_FROM, Engine

        device, precision, uses_unet = choose_device(self.device), self._precision_for(sampler), sampler.passes > 0
        if (uses_unet, precision) not in self._engines:
            checkpoint = self.checkpoint if uses_unet else None
            self._engines[uses_unet, precision] = Engine(checkpoint, device, precision, self.engines)
        engine = self._engines[uses_unet, precision]
        pays = device.type == "cuda" and count * sampler.passes >= WORTH_COMPILING_FROM
        if pays if self.compile is None else self.compile:
            engine.precision_for(sampler)  # its trial has a batch shape of its own, so it goes first
            engine.compile()
        return engine

    def _fill(self, sampler: Sampler, sets: ImageSets, count: int) -> None:
        engine = self._engine_for(sampler, count)
        started = time.perf_counter()
        header = (self.index(sampler).recipe, engine.precision_for(sampler), self.diffusion if sampler.passes else "")
        with Progress(f"Projecting ({sampler.label})", count) as progress, ShardWriter(self.folder, *header) as writer:
            for pixels in sets():
                keys = image_keys(pixels)
                rows = self._missing_rows(sampler, keys)
                left = keys[rows]
                for images in engine.project(sampler, pixels[rows], left.tolist(), self.seed, self.batch_size):
                    writer.add(left[: len(images)], images)
                    left = left[len(images) :]
                    self.projected += len(images)
                    progress.advance(len(images))
        self.index(sampler).refresh()
        self.seconds += time.perf_counter() - started
