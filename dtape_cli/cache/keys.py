"""What names a projection: the image's pixels, and the recipe. No path, batch size or device is part of it."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtape_cli.datasets.pixels import Pixels
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.digests import digest_of

KEY_BYTES = 16
Keys = NDArray[np.bytes_]
Recipe = dict[str, Any]


def image_keys(pixels: Pixels) -> Keys:
    """Images are square RGB, so their bytes also fix their shape."""
    digests = (hashlib.sha256(image).digest()[:KEY_BYTES] for image in np.ascontiguousarray(pixels))
    return np.frombuffer(b"".join(digests), f"S{KEY_BYTES}")


def make_recipe(sampler: Sampler, denoiser_digest: str | None, projection_seed: int) -> Recipe:
    return {"sampler": sampler.describe(), "denoiser": denoiser_digest, "projection_seed": projection_seed}


def recipe_name(recipe: Recipe) -> str:
    """The start of the file names of a recipe's shards."""
    return f"{recipe['sampler']['name']}-{digest_of(recipe)[:16]}"
