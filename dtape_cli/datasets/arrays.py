"""Plain data in .npy and .npz files, and CIFAR-10's own test batch."""

import errno
import math
import pickle
import shutil
import tempfile
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.depth import white_level
from dtape_cli.datasets.pixels import CHUNK_VALUES, WHOLE, Framing, Keys, Pixels, Rows, as_nhwc, fit_rows
from dtape_cli.datasets.stamps import file_stamp, row_stamps
from dtape_cli.errors import UserError, first_line
from dtape_cli.limits import require_disk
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
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            raise UserError(f"{path} is too large to map into memory. Raise `ulimit -v`, or split it.") from error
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


class ArraySource(Source):
    """`mapping` gives the array anew for each read: a mapping that stayed would keep all it has read in memory."""

    def __init__(
        self,
        path: Path | str,
        mapping: Callable[[], NDArray[Any]],
        labels: NDArray[Any] | None = None,
        bit_depth: int | None = None,
        stamp: bytes | None = None,
    ) -> None:
        self.name, self._mapping, self._bit_depth, self._stamp = str(path), mapping, bit_depth, stamp
        images = self._images()
        self.count, self._shape = len(images), images.shape[1:]
        self.labels = None if labels is None else as_labels(labels, self.count, path)
        self._white = 255
        if images.dtype != np.uint8 or self._shape[2] == 4:
            extremes = self._extremes()
            self._require_opaque(extremes)
            self._white = white_level(extremes[..., :3], path, bit_depth)

    def _images(self) -> NDArray[Any]:
        return as_nhwc(self._mapping(), self.name)

    def _extremes(self) -> NDArray[Any]:
        """Least and greatest values, with a column for each channel."""
        step = max(1, CHUNK_VALUES // math.prod(self._shape))
        found = []
        for start in range(0, self.count, step):
            channels = np.moveaxis(self._images()[start : start + step], 3, 0)
            found += [[channel.min() for channel in channels], [channel.max() for channel in channels]]
        return np.array(found)

    def _require_opaque(self, extremes: NDArray[Any]) -> None:
        if self._shape[2] == 4 and not extremes[:, 3].min() == extremes[:, 3].max() >= extremes[:, :3].max():
            raise UserError(
                f"{self.name} has a fourth channel that is not simply opaque, and it may be alpha, depth or another "
                "band. Save the three channels that the classifier takes."
            )

    def own_size(self) -> int | None:
        height, width, _ = self._shape
        return height if height == width else None

    def stamps(self, shift: Shift, rows: Rows) -> Keys | None:
        return row_stamps(self._stamp, rows, self._bit_depth) if self._stamp else None

    def read(self, shift: Shift, rows: Rows, size: int, framing: Framing = WHOLE) -> Pixels:
        return fit_rows(self._images(), rows, size, framing, self.name, self._white)


def open_npy(path: Path, bit_depth: int | None = None) -> ArraySource:
    with _explaining_failure(path):
        stamp = file_stamp(path)
    return ArraySource(path, partial(map_array, path), bit_depth=bit_depth, stamp=stamp)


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


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """An array's shape, whether it is in Fortran's order, and its type."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)


def _refuse_unnamed_labels(archive: zipfile.ZipFile, others: dict[str, str], count: int, path: Path) -> None:
    for key, member in others.items():
        with suppress(ValueError), archive.open(member) as file:  # what is no array holds no labels
            shape, _, dtype = _read_header(file)
            if shape in ((count,), (count, 1)) and dtype.kind in "ui":
                raise UserError(
                    f"{path} has a whole number for each image in '{key}'. If those are the classes, call the array "
                    "'labels'; if not, add `no_labels`."
                )


def _unpacked(archive: zipfile.ZipFile, member: str, path: Path) -> Callable[[], NDArray[Any]]:
    """An array in an archive cannot be mapped, so it goes into a temporary file that has no name."""
    require_disk(archive.getinfo(member).file_size, Path(tempfile.gettempdir()), f"Unpacking {path}")
    copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the mapping)
    with archive.open(member) as file:
        shape, is_fortran, dtype = _read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        shutil.copyfileobj(file, copy)
    if copy.tell() != math.prod(shape) * dtype.itemsize:
        raise ValueError("its length does not match its shape")
    if not copy.tell():  # an empty file cannot be mapped
        return partial(np.empty, shape, dtype)
    copy.flush()

    def mapping() -> NDArray[Any]:
        return np.memmap(copy, dtype, "r", shape=shape, order="F" if is_fortran else "C")

    weakref.finalize(mapping, copy.close)
    return mapping


def open_npz(path: Path, with_labels: bool = True, bit_depth: int | None = None) -> ArraySource:
    with _explaining_failure(path), zipfile.ZipFile(path) as archive:
        stamp = file_stamp(path)
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        images_key = _array_named(IMAGE_WORDS, list(members), path)
        if images_key is None:
            raise UserError(
                f"{path} has no array named 'images' (it has: {', '.join(members) or 'none'}). "
                "Save it with numpy.savez(path, images=..., labels=...)."
            )
        labels_key = _array_named(LABEL_WORDS, list(members), path) if with_labels else None
        mapping = _unpacked(archive, members.pop(images_key), path)
        labels = np.array(_unpacked(archive, members[labels_key], path)()) if labels_key else None
        source = ArraySource(path, mapping, labels, bit_depth, stamp)
        if with_labels and labels_key is None:
            _refuse_unnamed_labels(archive, members, source.count, path)
    if images_key != "images":
        log.info(f"Reading the array '{images_key}' of {path.name}.")
    return source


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
        images = np.reshape(batch.get("data", []), (-1, 3, 32, 32))
        return ArraySource(folder, lambda: images, np.array(batch.get("labels")))
