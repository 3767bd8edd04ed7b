"""The corruptions of CIFAR-10-C (Hendrycks and Dietterich, 2019), seeded and batched.

Each takes float NHWC images in [0, 1], a level (the severity less one) and a generator.
"""

import zlib

import numpy as np

from dtape_cli.datasets.corruptions import blur, digital, noise, weather
from dtape_cli.datasets.corruptions.filters import truncate
from dtape_cli.datasets.pixels import Pixels

CHUNK = 100

_BY_NAME = {
    function.__name__: function
    for function in (
        noise.gaussian_noise, noise.shot_noise, noise.impulse_noise, noise.speckle_noise,
        blur.defocus_blur, blur.glass_blur, blur.motion_blur, blur.zoom_blur, blur.gaussian_blur,
        weather.snow, weather.frost, weather.fog, weather.spatter,
        digital.brightness, digital.contrast, digital.saturate, digital.elastic_transform, digital.pixelate,
        digital.jpeg_compression,
    )
}  # fmt: skip


def corrupt(pixels: Pixels, name: str, severity: int, seed: int = 0) -> Pixels:
    """An image's draws do not depend on how many images follow it, so a longer set extends a shorter one."""
    corrupted = np.empty_like(pixels)
    for start in range(0, len(pixels), CHUNK):
        chunk = pixels[start : start + CHUNK]
        full = np.resize(chunk, (CHUNK, *chunk.shape[1:]))
        rng = np.random.default_rng([seed, zlib.crc32(name.encode()), severity, start])
        corrupted[start : start + CHUNK] = truncate(_BY_NAME[name](full / 255, severity - 1, rng))[: len(chunk)]
    return corrupted
