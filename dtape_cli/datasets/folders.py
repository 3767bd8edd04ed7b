"""Plain data as a folder of image files, with or without class subfolders."""

import os
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.pixels import Pixels, Rows, allocate, fit_picture, to_uint8, white_level
from dtape_cli.errors import UserError, first_line
from dtape_cli.limits import MOST_PIXELS, require_memory
from dtape_cli.progress import log

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # none of them starts another program
SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif",
    ".heic", ".heif",  # unreadable, and an error is better than leaving photos out
)  # fmt: skip
BYTES_A_PIXEL_WHILE_DECODING = 12
THREADS_PAY_FROM_BYTES = 50_000  # smaller files spend their time in Python, where threads only contend

Image.MAX_IMAGE_PIXELS = MOST_PIXELS


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _fail(error: OSError) -> None:
    raise error


def list_files(root: Path) -> tuple[list[str], list[str]]:
    """The visible files, relative to the root, and its immediate subfolders."""
    files: list[str] = []
    top: list[str] = []
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_fail):
        here = Path(folder)
        above = {place.resolve() for place in (here, *here.parents)}  # a link to one of these would never end
        subfolders[:] = [name for name in subfolders if not _is_hidden(name) and (here / name).resolve() not in above]
        if here == root:
            top = sorted(subfolders)
        prefix = "" if here == root else f"{here.relative_to(root).as_posix()}/"
        files += [prefix + name for name in names if not _is_hidden(name)]
    return sorted(files), top


def read_picture(path: Path, size: int) -> Pixels:
    try:
        with Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            require_memory(file.width * file.height * BYTES_A_PIXEL_WHILE_DECODING, path, "Shrink that image.")
            ImageOps.exif_transpose(file, in_place=True)
            if file.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them
                values = np.asarray(file)
                white = 65535 if file.mode.startswith("I") else white_level(values, path)
                return fit_picture(Image.fromarray(to_uint8(values, white)), size)
            return fit_picture(file, size)
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} has more than {MOST_PIXELS:,} pixels. Shrink it, or move it away.") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(
            f"Cannot read the image {path} ({first_line(error)}). Save it again as PNG or JPEG, or move it away."
        ) from error


class FolderSource(Source):
    def __init__(self, root: Path, with_labels: bool) -> None:
        self.name, self._root = str(root), root
        files, subfolders = list_files(root)
        self._files = self.paths = [file for file in files if file.lower().endswith(SUFFIXES)]
        self.count = len(self._files)
        if not self._files:
            raise UserError(f"{root} holds no images and no CIFAR-10-C arrays. Check the path.")
        if others := sorted(set(files) - set(self._files)):
            log.info(f"Left out {len(others):,} files that are not images, such as {others[0]}.")

        loose = [file for file in self._files if "/" not in file]
        if not with_labels or len(loose) == self.count:
            return
        if loose:
            raise UserError(
                f"{root} has images in subfolders and beside them (such as {loose[0]}), so the labels are ambiguous. "
                "Move those into a class folder, or add --no-labels."
            )
        index = {name: position for position, name in enumerate(subfolders)}
        self.labels = np.array([index[file.partition("/")[0]] for file in self._files])
        self.class_folders = [unicodedata.normalize("NFC", name) for name in subfolders]

    def read(self, shift: Shift, rows: Rows, size: int) -> Pixels:
        pixels = allocate(len(rows), size, self.name)
        paths = [self._root / self._files[row] for row in rows]
        large = paths[0].exists() and paths[0].stat().st_size > THREADS_PAY_FROM_BYTES
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for position, picture in enumerate((pool.map if large else map)(lambda p: read_picture(p, size), paths)):
                pixels[position] = picture
        return pixels
