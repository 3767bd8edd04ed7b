"""Plain data as a folder of image files, with or without class subfolders."""

import os
import sys
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.depth import to_uint8, white_level
from dtape_cli.datasets.file_list import FileList
from dtape_cli.datasets.pictures import SUFFIXES, UnreadableError, decode, deep_values, is_deep, opened, upright
from dtape_cli.datasets.pixels import KEY_TYPE, WHOLE, Framing, Keys, Pixels, Rows, allocate, fit_picture
from dtape_cli.datasets.stamps import file_stamp
from dtape_cli.errors import UserError
from dtape_cli.progress import log

THREADS_PAY_FROM_BYTES = 50_000  # smaller files spend their time in Python, where threads only contend
SIZES_CHECKED = 500  # of a larger set, an even spread


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _fail(error: OSError) -> None:
    raise error


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not _is_hidden(entry.name))


def list_files(root: Path) -> list[str]:
    """The visible files, relative to the root."""
    files: list[str] = []
    for folder, inner, names in os.walk(root, followlinks=True, onerror=_fail):
        here = Path(folder)
        if inner:
            above = {place.resolve() for place in (here, *here.parents)}  # a link to one of these would never end
            inner[:] = [name for name in inner if not _is_hidden(name) and (here / name).resolve() not in above]
        prefix = "" if here == root else f"{here.relative_to(root).as_posix()}/"
        files += [sys.intern(prefix + name) for name in names if not _is_hidden(name)]  # shifts share their names
    return sorted(files)


def list_images(root: Path) -> list[str]:
    files = list_files(root)
    images = [file for file in files if file.lower().endswith(SUFFIXES)]
    others = sorted(set(files) - set(images))
    if dead := [file for file in others if not (root / file).exists()]:
        raise UserError(f"{root / dead[0]} is a link to nothing, and may be a class. Mend it, or remove it.")
    if not images:
        raise UserError(f"{root} holds no images and no CIFAR-10-C arrays. Check the path.")
    if others:
        log.info(f"Left out {len(others):,} files that are not images, such as {others[0]}.")
    return images


def _folder_of(file: str) -> str:
    return file.rpartition("/")[0]


class FolderSource(Source):
    has_files = True

    def __init__(
        self, root: Path, with_labels: bool, bit_depth: int | None = None, listed: FileList | None = None
    ) -> None:
        self.name, self._root, self._bit_depth = str(root), root, bit_depth
        self._whites: dict[bool, int] = {}  # for files of floats, and of whole numbers
        self._finding_white = threading.Lock()
        self._has_deep_files = False
        self._all_files = list_images(root)
        self._files = listed.select(self._all_files, root) if listed else self._all_files
        self.count, self.is_listed = len(self._files), listed is not None

        loose = [file for file in self._files if "/" not in file]
        if not with_labels or len(loose) == self.count:
            return
        if loose:
            raise UserError(
                f"{root} has images in subfolders and beside them (such as {loose[0]}), so the labels are ambiguous. "
                "Move those into a class folder, or add `no_labels`."
            )
        folders = sorted(set(map(_folder_of, self._all_files)) - {""})
        numbers = {folder: number for number, folder in enumerate(folders)}
        self.labels = np.array([numbers[_folder_of(file)] for file in self._files])
        self.class_folders = [unicodedata.normalize("NFC", name) for name in folders]

    def paths(self, shift: Shift) -> list[str]:
        return self._files

    def stamps(self, shift: Shift, rows: Rows) -> Keys | None:
        """A deep picture's scale depends on all the others, so its own file does not settle its pixels."""
        if self._has_deep_files:
            return None
        try:
            stamps = [file_stamp(f"{self.name}/{self._files[row]}") for row in rows.tolist()]
        except OSError:  # reading it will say why
            return None
        return np.frombuffer(b"".join(stamps), KEY_TYPE)

    def own_size(self) -> int | None:
        sides: set[int] = set()
        for name in self._files[:: 1 + self.count // SIZES_CHECKED]:
            with suppress(UnreadableError), opened(self._root / name) as file:
                sides.update(file.size)
            if len(sides) > 1:
                return None
        return sides.pop() if sides else None

    def _white(self, of_floats: bool) -> int:
        with self._finding_white:
            if of_floats not in self._whites:
                extremes = []
                for path in (self._root / name for name in self._all_files):
                    with suppress(UnreadableError), opened(path) as file:
                        if is_deep(file) and (file.mode == "F") == of_floats:
                            values = deep_values(file, path)
                            extremes += [values.min(), values.max()]
                self._whites[of_floats] = white_level(np.array(extremes), self.name, self._bit_depth)
        return self._whites[of_floats]

    def _picture(self, path: Path, side: int) -> Image.Image:
        with opened(path) as file:
            if not is_deep(file):
                return upright(decode(file, path, side), file)
            self._has_deep_files = True
            values = deep_values(file, path)
            white = white_level(values, path, self._bit_depth) if self._bit_depth else self._white(file.mode == "F")
            return upright(Image.fromarray(to_uint8(values, white)), file)

    def read(self, shift: Shift, rows: Rows, size: int, framing: Framing = WHOLE) -> Pixels:
        def fitted(path: Path) -> Pixels:
            return fit_picture(self._picture(path, framing.resized(size)), size, framing)

        pixels = allocate(len(rows), size, self.name)
        paths = [self._root / self._files[row] for row in rows]
        large = paths[0].exists() and paths[0].stat().st_size > THREADS_PAY_FROM_BYTES
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for position, picture in enumerate((pool.map if large else map)(fitted, paths)):
                pixels[position] = picture
        return pixels
