"""Bringing arrays and pictures to one form: square uint8 RGB, NHWC."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from dtape_cli.errors import UserError
from dtape_cli.limits import require_memory

Pixels = NDArray[np.uint8]
Rows = NDArray[np.int64]

LUMA = (0.299, 0.587, 0.114)
CHANNEL_COUNTS = (1, 3, 4)
CHUNK_VALUES = 2**24


def as_nhwc(array: NDArray[Any], source: object) -> NDArray[Any]:
    """A view of a stack of images with the channels last."""
    if array.dtype.kind not in "uifb":
        raise UserError(f"{source} holds values of type {array.dtype}. Save the images as an array of numbers.")
    if array.size == 0:
        raise UserError(f"{source} holds no images (shape {array.shape}). Give a file that has some.")
    if array.ndim == 3 and min(array.shape[1:]) > max(CHANNEL_COUNTS):
        return array[..., None]
    if array.ndim == 4:
        first, last = array.shape[1] in CHANNEL_COUNTS, array.shape[3] in CHANNEL_COUNTS
        if first != last:
            return array if last else np.moveaxis(array, 1, 3)
    raise UserError(
        f"{source} has shape {array.shape}, which is not clearly a stack of images. "
        "Save it as (N, H, W, 3), (N, 3, H, W) or (N, H, W); for one image, N is 1."
    )


def white_level(array: NDArray[Any], source: object) -> int:
    """The value that stands for white. It is judged on the whole array, so that --limit cannot change it."""
    if array.dtype == np.uint8:
        return 255
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise UserError(f"{source} contains NaN or infinite values. Remove or mend those images.")
    if low >= -1e-3:
        if high <= 1 + 1e-3:
            return 1
        if high <= 255.5 and (array.dtype.kind != "f" or high > 8):
            return 255
        if array.dtype.kind == "u" and array.itemsize == 2:
            return 65535
    raise UserError(
        f"{source} has values from {low:.4g} to {high:.4g}, so its scale is ambiguous. Save the images as 0-255 or "
        "as floats in [0, 1], without normalisation; --mean and --std apply that."
    )


def to_uint8(array: NDArray[Any], white: int) -> Pixels:
    if array.dtype == np.uint8:
        return array
    return np.asarray(np.clip(array.astype(np.float32) * (255 / white), 0, 255).round(), np.uint8)


def fit_picture(picture: Image.Image, size: int) -> Pixels:
    """Lay transparent parts on white, resize the short side to `size`, and crop the centre."""
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    return np.asarray(picture if picture.size == (size, size) else ImageOps.fit(picture, (size, size)))


def allocate(count: int, size: int, source: object) -> Pixels:
    require_memory(count * size * size * 3, f"Reading {count:,} images of {source} at {size} pixels")
    return np.empty((count, size, size, 3), np.uint8)


def fit_rows(array: NDArray[Any], rows: Rows, size: int, source: object) -> Pixels:
    """Read some rows of an array of images, which may be mapped from a file."""
    array = as_nhwc(array, source)
    fitted, white = allocate(len(rows), size, source), white_level(array, source)
    needs_fitting = array.shape[1:3] != (size, size) or array.shape[3] == 4
    step = max(1, CHUNK_VALUES // max(array[0].size, fitted[0].size))
    for start in range(0, len(rows), step):
        chunk = to_uint8(array[rows[start : start + step]], white)
        if needs_fitting:
            chunk = np.stack([fit_picture(Image.fromarray(np.squeeze(image)), size) for image in chunk])
        fitted[start : start + step] = chunk
    return fitted
