"""Plain data as a folder of image files, with or without class subfolders."""

import os
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.depth import to_uint8, white_level
from dtape_cli.datasets.pictures import SUFFIXES, decode, deep_values, is_deep, opened, upright
from dtape_cli.datasets.pixels import WHOLE, Framing, Pixels, Rows, allocate, fit_picture
from dtape_cli.errors import UserError
from dtape_cli.progress import log

THREADS_PAY_FROM_BYTES = 50_000  # smaller files spend their time in Python, where threads only contend


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _fail(error: OSError) -> None:
    raise error


def list_files(root: Path) -> list[str]:
    """The visible files, relative to the root."""
    files: list[str] = []
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_fail):
        here = Path(folder)
        above = {place.resolve() for place in (here, *here.parents)}  # a link to one of these would never end
        subfolders[:] = [name for name in subfolders if not _is_hidden(name) and (here / name).resolve() not in above]
        prefix = "" if here == root else f"{here.relative_to(root).as_posix()}/"
        files += [prefix + name for name in names if not _is_hidden(name)]
    return sorted(files)


class FolderSource(Source):
    def __init__(self, root: Path, with_labels: bool, bit_depth: int | None = None) -> None:
        self.name, self._root, self._bit_depth = str(root), root, bit_depth
        self._whites: dict[bool, int] = {}  # for files of floats, and of whole numbers
        self._finding_white = threading.Lock()
        files = list_files(root)
        self._files = self.paths = [file for file in files if file.lower().endswith(SUFFIXES)]
        self.count = len(self._files)
        others = sorted(set(files) - set(self._files))
        if dead := [file for file in others if not (root / file).exists()]:
            raise UserError(f"{root / dead[0]} is a link to nothing, and may be a class. Mend it, or remove it.")
        if not self._files:
            raise UserError(f"{root} holds no images and no CIFAR-10-C arrays. Check the path.")
        if others:
            log.info(f"Left out {len(others):,} files that are not images, such as {others[0]}.")

        loose = [file for file in self._files if "/" not in file]
        if not with_labels or len(loose) == self.count:
            return
        if loose:
            raise UserError(
                f"{root} has images in subfolders and beside them (such as {loose[0]}), so the labels are ambiguous. "
                "Move those into a class folder, or add --no-labels."
            )
        folders, self.labels = np.unique([file.rpartition("/")[0] for file in self._files], return_inverse=True)
        self.class_folders = [unicodedata.normalize("NFC", str(name)) for name in folders]

    def own_size(self) -> int | None:
        sides: set[int] = set()
        for name in self._files:
            with opened(self._root / name) as file:
                sides.update(file.size)
            if len(sides) > 1:
                return None
        return sides.pop()

    def _white(self, of_floats: bool) -> int:
        with self._finding_white:
            if of_floats not in self._whites:
                extremes = []
                for path in (self._root / name for name in self._files):
                    with opened(path) as file:
                        if is_deep(file) and (file.mode == "F") == of_floats:
                            values = deep_values(file, path)
                            extremes += [values.min(), values.max()]
                self._whites[of_floats] = white_level(np.array(extremes), self.name, self._bit_depth)
        return self._whites[of_floats]

    def _picture(self, path: Path) -> Image.Image:
        with opened(path) as file:
            if not is_deep(file):
                return upright(decode(file, path), file)
            values = deep_values(file, path)
            return upright(Image.fromarray(to_uint8(values, self._white(file.mode == "F"))), file)

    def read(self, shift: Shift, rows: Rows, size: int, framing: Framing = WHOLE) -> Pixels:
        def fitted(path: Path) -> Pixels:
            return fit_picture(self._picture(path), size, framing)

        pixels = allocate(len(rows), size, self.name)
        paths = [self._root / self._files[row] for row in rows]
        large = paths[0].exists() and paths[0].stat().st_size > THREADS_PAY_FROM_BYTES
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for position, picture in enumerate((pool.map if large else map)(fitted, paths)):
                pixels[position] = picture
        return pixels
