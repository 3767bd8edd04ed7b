"""Decoding one image file, upright and at its full bit depth."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageFile

from dtape_cli.errors import UserError, first_line
from dtape_cli.limits import MOST_PIXELS, require_memory

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")  # none of them starts another program
SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif",
    ".heic", ".heif",
)  # fmt: skip
BYTES_A_PIXEL_WHILE_DECODING = 12
JPEGS = ("JPEG", "MPO")
REDUCING_GAP = 2  # as in Pillow's thumbnails, which are hard to tell from a full resampling
JPEG_END = b"\xff\xd9"
TURNS = {  # by EXIF orientation. Pillow's own function also rewrites the tags, and fails on a mistyped one.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = MOST_PIXELS
register_heif_opener()


class UnreadableError(UserError):
    """A file is no picture, or a damaged one."""


def _require_one_page(file: ImageFile.ImageFile, path: Path) -> None:
    """A phone's further frames are previews or parts of the photograph, and smaller pages are previews too."""
    if file.format not in ("MPO", "HEIF") and getattr(file, "is_animated", False):
        size = file.size
        file.seek(1)
        if file.size == size:
            raise UserError(f"{path} holds {getattr(file, 'n_frames', 2)} pages or frames. Save each as its own file.")
        file.seek(0)


@contextmanager
def opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    """With its header read and checked."""
    try:
        with Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            require_memory(file.width * file.height * BYTES_A_PIXEL_WHILE_DECODING, path, "Shrink that image.")
            _require_one_page(file, path)
            yield file
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} has more than {MOST_PIXELS:,} pixels. Shrink it, or move it away.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UnreadableError(
            f"Cannot read the image {path} ({first_line(error)}). Save it again as PNG or JPEG, or move it away."
        ) from error


def is_deep(file: ImageFile.ImageFile) -> bool:
    """Whether it has more than 8 bits a channel."""
    is_deep_colour = file.format in ("PNG", "TIFF") and ";16" in str(file.tile[0].args if file.tile else "")
    return is_deep_colour or file.mode.startswith(("I", "F"))


def deep_values(file: ImageFile.ImageFile, path: Path) -> NDArray[Any]:
    """Pillow keeps only the top 8 bits of deep colour, where a 12-bit picture is black."""
    if file.mode.startswith(("I", "F")):
        return np.asarray(file)
    import cv2

    values = cv2.imdecode(
        np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    )
    if values is None:
        raise ValueError("its 16-bit colour is damaged")
    return np.asarray(values[..., ::-1])


def _drafted(file: ImageFile.ImageFile, side: int) -> ImageFile.ImageFile:
    """A JPEG then decodes at a half, a quarter or an eighth of its size, if that leaves enough for this side."""
    if file.format in JPEGS:
        file.draft(None, (REDUCING_GAP * side, REDUCING_GAP * side))
    return file


def decode(file: ImageFile.ImageFile, path: Path, side: int) -> Image.Image:
    """`side` is what its shorter side will be resized to."""
    try:
        _drafted(file, side).load()
    except OSError:
        if file.format != "JPEG":
            raise
        # Some cameras leave out the end marker. If all else is there, what comes before the marker changes nothing.
        content = path.read_bytes().removesuffix(JPEG_END[:1])
        mended = (Image.open(io.BytesIO(content + filler + JPEG_END)) for filler in (b"", b"\x5a" * 64))
        ended, padded = (_drafted(one, side) for one in mended)
        if ended.tobytes() != padded.tobytes():
            raise
        return ended
    return file


def upright(picture: Image.Image, file: Image.Image) -> Image.Image:
    turn = TURNS.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)
