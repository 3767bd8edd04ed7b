"""Plain data in .npy and .npz files, and CIFAR-10's own test batch."""

import pickle
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.depth import white_level
from dtape_cli.datasets.pixels import WHOLE, Framing, Pixels, Rows, as_nhwc, fit_rows
from dtape_cli.errors import UserError, first_line
from dtape_cli.limits import require_memory
from dtape_cli.progress import log

CIFAR10_FOLDER, CIFAR10_TEST_BATCH = "cifar-10-batches-py", "test_batch"
IMAGE_WORDS = ("images", "image", "imgs", "x", "data")
LABEL_WORDS = ("labels", "label", "y", "targets", "target")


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
    is_table = array.ndim == 2 and len(array) == count and array.shape[1] > 1 and array.dtype.kind in "uifb"
    if is_table and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():  # one-hot
        array = array.argmax(1)
    if array.shape not in ((count,), (count, 1)):
        raise UserError(f"The labels of {source} have shape {array.shape}. Give {count}: one class index an image.")
    if array.dtype.kind not in "uifb" or not np.all((array >= 0) & (array < 2**31) & (array == array // 1)):
        raise UserError(
            f"The labels of {source} are not whole numbers from 0 up. Save class indices, or leave them out."
        )
    return np.array(array, np.int64).reshape(count)


def square_side(images: NDArray[Any]) -> int | None:
    return int(images.shape[1]) if images.shape[1] == images.shape[2] else None


class ArraySource(Source):
    def __init__(
        self, path: Path, images: NDArray[Any], labels: NDArray[Any] | None = None, bit_depth: int | None = None
    ) -> None:
        self.name, self._images = str(path), as_nhwc(images, path)
        self.count = len(self._images)
        self.labels = None if labels is None else as_labels(labels, self.count, path)
        self._white = white_level(self._images, path, bit_depth)

    def own_size(self) -> int | None:
        return square_side(self._images)

    def read(self, shift: Shift, rows: Rows, size: int, framing: Framing = WHOLE) -> Pixels:
        return fit_rows(self._images, rows, size, framing, self.name, self._white)


def _array_named(words: tuple[str, ...], keys: list[str], path: Path) -> str | None:
    """Keras and MedMNIST keep several splits in one file, and the test split is the one to score."""
    if words[0] in keys:
        return words[0]
    for form in ("{}", "{}_test", "test_{}"):
        found = [key for key in keys if key.lower() in map(form.format, words)]
        if len(found) > 1:
            raise UserError(f"{path} has the arrays {' and '.join(found)}. Call the one to use '{words[0]}'.")
        if found:
            return found[0]
    return None


def _refuse_unnamed_labels(archive: Any, images_key: str, count: int, path: Path) -> None:
    for key in archive:
        with suppress(ValueError):  # pickled objects, which are no labels
            if key != images_key and archive[key].shape in ((count,), (count, 1)) and archive[key].dtype.kind in "ui":
                raise UserError(
                    f"{path} has a whole number for each image in '{key}'. If those are the classes, call the array "
                    "'labels'; if not, add --no-labels."
                )


def open_npz(path: Path, with_labels: bool = True, bit_depth: int | None = None) -> ArraySource:
    with _explaining_failure(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        keys = list(archive)
        images_key = _array_named(IMAGE_WORDS, keys, path)
        if images_key is None:
            raise UserError(
                f"{path} has no array named 'images' (it has: {', '.join(keys) or 'none'}). "
                "Save it with numpy.savez(path, images=..., labels=...)."
            )
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.zip.infolist()}  # type: ignore[union-attr]
        labels_key = _array_named(LABEL_WORDS, keys, path) if with_labels else None
        require_memory(
            sizes[images_key] + sizes.get(labels_key or "", 0), path, "Split it, or save the images as .npy."
        )
        images = np.asarray(archive[images_key])
        if with_labels and labels_key is None:
            _refuse_unnamed_labels(archive, images_key, len(images), path)
        if images_key != "images":
            log.info(f"Reading the array '{images_key}' of {path.name}.")
        labels = np.asarray(archive[labels_key]) if labels_key else None
        return ArraySource(path, images, labels, bit_depth)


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
