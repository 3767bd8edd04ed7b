"""The corruptions of CIFAR-10-C and ImageNet-C (Hendrycks and Dietterich, 2019), seeded and batched.

Each takes float NHWC images in [0, 1], a level and a generator.
"""

import zlib

import numpy as np

from dtape_cli.datasets.corruptions import blur, digital, noise, weather
from dtape_cli.datasets.corruptions.filters import truncate
from dtape_cli.datasets.corruptions.levels import Level
from dtape_cli.datasets.names import LARGEST_SMALL
from dtape_cli.datasets.pixels import Pixels

CHUNK = 100  # small images
SAVED_QUALITY = 85  # ImageNet-C's files are JPEGs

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


def corrupt(pixels: Pixels, name: str, severity: int, seed: int = 0, first: int = 0) -> Pixels:
    """An image's draws depend only on its row, so a longer set extends a shorter one.

    `first` is the row of the first of these. For small images it is a multiple of CHUNK.
    """
    level = Level(severity, is_large=pixels.shape[1] > LARGEST_SMALL)
    length = 1 if level.is_large else CHUNK
    corrupted = np.empty_like(pixels)
    for start in range(0, len(pixels), length):
        chunk = pixels[start : start + length]
        full = np.resize(chunk, (length, *chunk.shape[1:]))
        rng = np.random.default_rng([seed, zlib.crc32(name.encode()), severity, first + start])
        done = truncate(_BY_NAME[name](full / 255, level, rng))[: len(chunk)]
        corrupted[start : start + length] = digital.through_jpeg(done, SAVED_QUALITY) if level.is_large else done
    return corrupted
