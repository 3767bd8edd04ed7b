"""Which value stands for white. Files rarely say, so it is taken from the whole set, and never from one image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtape_cli.errors import UserError
from dtape_cli.progress import log

BIT_DEPTHS = (8, 10, 12, 14, 16)


def white_level(values: NDArray[Any], source: object, bit_depth: int | None = None) -> int:
    """`values` are the whole set's, or just its least and greatest."""
    if values.dtype == np.uint8:
        return 255
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise UserError(f"{source} contains NaN or infinite values. Remove or mend those images.")
    ambiguous = f"{source} has values from {low:.4g} to {high:.4g}, so its scale is ambiguous."
    if bit_depth is not None:
        if low < 0 or high >= 2**bit_depth:
            raise UserError(f"{source} has values from {low:.4g} to {high:.4g}, beyond `bit_depth={bit_depth}`.")
        return int(2**bit_depth - 1)
    if low < -1e-3 or high >= 2**16 or (values.dtype.kind == "f" and 1 + 1e-3 < high <= 8):
        raise UserError(
            f"{ambiguous} Save the images as 0-255 or as floats in [0, 1], without normalisation; `mean` and `std` "
            "apply that. For whole numbers of more than 16 bits, give `bit_depth`."
        )
    if high <= 1 + 1e-3:
        return 1
    bits = next(bits for bits in BIT_DEPTHS if high < 2**bits)
    if 8 < bits < 16 and high < 2 ** (bits - 1):
        raise UserError(f"{ambiguous} These may be dark pictures of any depth. Give the camera's `bit_depth`.")
    if bits > 8 or values.dtype.itemsize == 2:
        log.info(f"{source} has values up to {high:.0f}, so it is read as {bits}-bit data; `bit_depth` sets another.")
    return int(2**bits - 1)


def to_uint8(array: NDArray[Any], white: int) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    return np.asarray(np.clip(array.astype(np.float32) * (255 / white), 0, 255).round(), np.uint8)
