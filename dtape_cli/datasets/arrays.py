"""Plain data in .npy and .npz files, and CIFAR-10's own test batch."""

import pickle
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.pixels import Pixels, Rows, as_nhwc, fit_rows
from dtape_cli.errors import UserError, first_line
from dtape_cli.limits import require_memory

CIFAR10_FOLDER, CIFAR10_TEST_BATCH = "cifar-10-batches-py", "test_batch"


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UserError(f"{path} does not exist. Check the path.") from error
    except (
        ValueError, TypeError, EOFError, OSError, SyntaxError, OverflowError, RuntimeError,
        zipfile.BadZipFile, zlib.error, tokenize.TokenError, pickle.UnpicklingError,
    ) as error:  # fmt: skip
        raise UserError(
            f"Cannot read {path}: it is truncated, damaged, or not a plain array ({first_line(error)}). "
            "Download or save it again."
        ) from error


def map_array(path: Path) -> NDArray[Any]:
    with _explaining_failure(path):
        array: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    return array


def as_labels(array: NDArray[Any], count: int, source: object) -> Rows:
    if array.shape not in ((count,), (count, 1)):
        raise UserError(f"The labels of {source} have shape {array.shape}. Give {count}: one class index an image.")
    if array.dtype.kind not in "uifb" or not np.all((array >= 0) & (array < 2**31) & (array == array // 1)):
        raise UserError(
            f"The labels of {source} are not whole numbers from 0 up. Save class indices, or leave them out."
        )
    return np.array(array, np.int64).reshape(count)


class ArraySource(Source):
    def __init__(self, path: Path, images: NDArray[Any], labels: NDArray[Any] | None = None) -> None:
        self.name, self._images = str(path), as_nhwc(images, path)
        self.count = len(self._images)
        self.labels = None if labels is None else as_labels(labels, self.count, path)

    def read(self, shift: Shift, rows: Rows, size: int) -> Pixels:
        return fit_rows(self._images, rows, size, self.name)


def open_npz(path: Path, with_labels: bool = True) -> ArraySource:
    with _explaining_failure(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if "images" not in archive:
            raise UserError(
                f"{path} has no array named 'images' (it has: {', '.join(archive) or 'none'}). "
                "Save it with numpy.savez(path, images=..., labels=...)."
            )
        wanted = [entry for entry in archive.zip.infolist() if entry.filename in ("images.npy", "labels.npy")]  # type: ignore[union-attr]
        require_memory(sum(entry.file_size for entry in wanted), path, "Split it, or save the images as .npy.")
        labels = np.asarray(archive["labels"]) if with_labels and "labels" in archive else None
        return ArraySource(path, np.asarray(archive["images"]), labels)


class _ArraysOnly(pickle.Unpickler):
    """CIFAR-10 comes pickled. This builds its arrays and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {"ndarray": np.ndarray, "dtype": np.dtype, "_reconstruct": np.empty(0).__reduce__()[0]}
        if module.split(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def open_cifar10(folder: Path) -> ArraySource:
    path = folder / CIFAR10_TEST_BATCH
    with _explaining_failure(path), path.open("rb") as file:
        batch = dict(_ArraysOnly(file, encoding="latin1").load())
        return ArraySource(folder, np.reshape(batch.get("data", []), (-1, 3, 32, 32)), np.array(batch.get("labels")))
