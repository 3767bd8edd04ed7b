"""From a --data value to a source of images."""

from pathlib import Path

from dtape_cli.assets import EMBEDDED
from dtape_cli.datasets.arrays import CIFAR10_TEST_BATCH, ArraySource, map_array, open_cifar10, open_npz
from dtape_cli.datasets.base import Source
from dtape_cli.datasets.benchmark import BenchmarkSource, EmbeddedSource, is_benchmark
from dtape_cli.datasets.folders import FolderSource
from dtape_cli.errors import UserError


def open_source(data: str | Path, with_labels: bool = True, bit_depth: int | None = None) -> Source:
    if data == EMBEDDED:
        return EmbeddedSource()
    path = Path(data).expanduser().absolute()
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path, or run `dtape fetch` for CIFAR-10-C.")
    if path.is_dir():
        if is_benchmark(path):
            return BenchmarkSource(path)
        if (path / CIFAR10_TEST_BATCH).is_file():
            return open_cifar10(path)
        return FolderSource(path, with_labels, bit_depth)
    if path.suffix.lower() == ".npz":
        return open_npz(path, with_labels, bit_depth)
    if path.suffix.lower() == ".npy":
        return ArraySource(path, map_array(path), bit_depth=bit_depth)
    raise UserError(f"dtape cannot read {path} as data. Give a folder of images, a CIFAR-10-C folder, .npy or .npz.")
