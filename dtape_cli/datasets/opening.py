"""From a path to a source of images."""

from collections.abc import Sequence
from pathlib import Path

from dtape_cli.assets import EMBEDDED
from dtape_cli.datasets.arrays import CIFAR10_TEST_BATCH, open_cifar10, open_npy, open_npz
from dtape_cli.datasets.base import Source
from dtape_cli.datasets.benchmark import BenchmarkSource, EmbeddedSource, is_benchmark
from dtape_cli.datasets.file_list import FileList
from dtape_cli.datasets.folders import FolderSource
from dtape_cli.datasets.trees import TreeSource, find_tree
from dtape_cli.errors import UserError


def _open_arrays(data: str | Path, path: Path, with_labels: bool, bit_depth: int | None) -> Source | None:
    """None for a folder of image files."""
    if data == EMBEDDED:
        return EmbeddedSource()
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path, or run `dtape fetch` for the official benchmarks.")
    if path.is_dir():
        if is_benchmark(path):
            return BenchmarkSource(path)
        return open_cifar10(path) if (path / CIFAR10_TEST_BATCH).is_file() else None
    if path.suffix.lower() == ".npz":
        return open_npz(path, with_labels, bit_depth)
    if path.suffix.lower() == ".npy":
        return open_npy(path, bit_depth)
    raise UserError(f"dtape cannot read {path} as data. Give a folder of images, a benchmark's folder, .npy or .npz.")


def open_source(
    data: str | Path,
    with_labels: bool = True,
    bit_depth: int | None = None,
    file_list: Path | None = None,
    wanted: tuple[Sequence[str], Sequence[int]] = ((), ()),
) -> Source:
    """`wanted` are the corruptions and severities that will be read, so that the state of others does not matter."""
    path = Path(data).expanduser().absolute()
    if arrays := _open_arrays(data, path, with_labels, bit_depth):
        if file_list:
            raise UserError(f"{arrays.name} has no image files to choose from. Leave out `file_list`.")
        return arrays
    listed = FileList.read(file_list) if file_list else None
    if tree := find_tree(path):
        return TreeSource(path, tree, with_labels, bit_depth, listed, wanted)
    return FolderSource(path, with_labels, bit_depth, listed)
