"""Bringing arrays and pictures to one form: square uint8 RGB, NHWC."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from dtape_cli.datasets.depth import to_uint8
from dtape_cli.errors import UserError, require_choice
from dtape_cli.limits import require_memory

Pixels = NDArray[np.uint8]
Rows = NDArray[np.int64]
Keys = NDArray[np.bytes_]

KEY_BYTES = 16
KEY_TYPE = f"S{KEY_BYTES}"
LUMA = (0.299, 0.587, 0.114)
CHANNEL_COUNTS = (1, 3, 4)
CHUNK_VALUES = 2**24
INTERPOLATIONS = {kind.name.lower(): kind for kind in Image.Resampling}


@dataclass(frozen=True)
class Framing:
    """How a picture of another size becomes the classifier's square."""

    crop: float = 1.0  # the share of the resized side that is kept
    interpolation: str = "bicubic"
    squash: bool = False  # resize both sides, and not just the shorter
    rounds_down: bool = False  # an odd margin, as transformers does

    def __post_init__(self) -> None:
        require_choice("interpolation", self.interpolation, INTERPOLATIONS)
        if not 0.1 <= self.crop <= 2:
            raise UserError(f"The crop is {self.crop}. Give the share of the side that is kept, such as 0.875.")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Framing":
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    def resized(self, size: int) -> int:
        return int(size / self.crop + 1e-6)


WHOLE = Framing()


def image_keys(pixels: Pixels) -> Keys:
    """Names by content. Images are square RGB, so their bytes also fix their shape."""
    digests = (hashlib.sha256(image).digest()[:KEY_BYTES] for image in np.ascontiguousarray(pixels))
    return np.frombuffer(b"".join(digests), KEY_TYPE)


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


def fit_picture(picture: Image.Image, size: int, framing: Framing = WHOLE) -> Pixels:
    """Lay transparent parts on white, resize, and crop the centre. A picture of the right size is left as it is."""
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    if picture.size == (size, size):
        return np.asarray(picture)
    if framing == WHOLE:
        return np.asarray(ImageOps.fit(picture, (size, size)))
    # Rounded as torchvision's Resize and CenterCrop do.
    short = framing.resized(size)
    width, height = (short if framing.squash else short * side // min(picture.size) for side in picture.size)
    left, top = ((side - size) // 2 if framing.rounds_down else round((side - size) / 2) for side in (width, height))
    resized = picture.resize((width, height), INTERPOLATIONS[framing.interpolation])
    return np.asarray(resized.crop((left, top, left + size, top + size)))


def allocate(count: int, size: int, source: object) -> Pixels:
    require_memory(
        count * size * size * 3, f"Reading {count:,} images of {source} at {size} pixels", "Lower `batch_size`."
    )
    return np.empty((count, size, size, 3), np.uint8)


def fit_rows(array: NDArray[Any], rows: Rows, size: int, framing: Framing, source: object, white: int = 255) -> Pixels:
    """Read some rows of an NHWC array, which may be mapped from a file."""
    fitted = allocate(len(rows), size, source)
    step = max(1, CHUNK_VALUES // max(array[0].size, fitted[0].size))
    for start in range(0, len(rows), step):
        chunk = to_uint8(array[rows[start : start + step]][..., :3], white)
        if array.shape[1:3] != (size, size):
            chunk = np.stack([fit_picture(Image.fromarray(np.squeeze(image)), size, framing) for image in chunk])
        fitted[start : start + step] = chunk
    return fitted


def images_digest(keys: Iterable[Keys], labels: Rows | None) -> str:
    digest = hashlib.sha256(b"" if labels is None else labels.astype("<i8").tobytes())
    for part in keys:
        digest.update(part.tobytes())
    return digest.hexdigest()
