"""Writing clean images out under every corruption, a few at a time and on every core."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import numpy as np
from threadpoolctl import threadpool_limits

from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.corruptions import CHUNK, corrupt
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.manifest import Manifest
from dtape_cli.datasets.names import LARGEST_SMALL
from dtape_cli.datasets.pixels import Pixels
from dtape_cli.datasets.writing import source_digest, write_benchmark
from dtape_cli.digests import digest_of
from dtape_cli.files import sole_writer
from dtape_cli.limits import require_disk, require_memory
from dtape_cli.progress import Progress

THREADS = min(16, os.cpu_count() or 1)
TASKS_A_THREAD = 8  # between writes
BYTES_A_VALUE = 48  # that a corruption needs while it works


def _copied(dataset: Dataset, copy: IO[bytes]) -> Iterator[Pixels]:
    with Progress("Reading", len(dataset)) as progress:
        for pixels in dataset.stream(Shift()):
            copy.write(pixels.data)
            progress.advance(len(pixels))
            yield pixels


def _read_back(copy: IO[bytes], size: int, length: int) -> Iterator[Pixels]:
    copy.seek(0)
    while content := copy.read(length * 3 * size**2):
        yield np.frombuffer(content, np.uint8).reshape(-1, size, size, 3)


def write_corrupted(
    folder: Path, dataset: Dataset, names: Sequence[str], severities: Sequence[int], seed: int, force: bool
) -> None:
    """The clean images go into a temporary file without a name, so that each is decoded once."""
    source, size = dataset.source, dataset.size
    task = CHUNK if size <= LARGEST_SMALL else 1
    length = THREADS * TASKS_A_THREAD * task
    require_memory(3 * size**2 * (THREADS * task * BYTES_A_VALUE + 3 * length), "Corrupting", "Lower `size`.")
    require_disk(2 * len(dataset) * 3 * size**2, folder, "Copying the clean images")
    labels = None if source.labels is None else source.labels[dataset.rows]
    with (
        sole_writer(folder),
        tempfile.TemporaryFile(dir=folder) as copy,
        ThreadPoolExecutor(THREADS) as pool,
        threadpool_limits(1),
    ):

        def images_for(name: str, severity: int) -> Iterator[Pixels]:
            for number, pixels in enumerate(_read_back(copy, size, length)):
                starts = range(0, len(pixels), task)
                rows = [(pixels[start : start + task], number * length + start) for start in starts]
                yield from pool.map(lambda part: corrupt(part[0], name, severity, seed, part[1]), rows)

        digest = source_digest(_copied(dataset, copy), labels)
        if size > LARGEST_SMALL:  # so that a folder that 0.1.0 began, with CIFAR's constants, is never continued
            digest = digest_of([digest, "ImageNet-C"])
        folders = None if source.class_folders is None else list(source.class_folders)
        plan = Manifest(list(names), list(severities), len(dataset), seed, digest, folders)
        write_benchmark(folder, plan, images_for, size, labels, _read_back(copy, size, length), force)
