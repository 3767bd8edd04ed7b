"""Changes of colour, geometry and encoding."""

import io

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from dtape_cli.datasets.corruptions.filters import Floats, gaussian, truncate
from dtape_cli.datasets.corruptions.levels import Level
from dtape_cli.datasets.pixels import Pixels

SATURATION, VALUE = 1, 2


def _rescale_in_hsv(x: Floats, channel: int, gain: float, offset: float) -> Floats:
    hsv = cv2.cvtColor(np.concatenate(x).astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., channel] = np.clip(gain * hsv[..., channel] + offset, 0, 1)
    return np.reshape(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), x.shape)


def brightness(x: Floats, level: Level, rng: Generator) -> Floats:
    return _rescale_in_hsv(x, VALUE, 1, level.pick((0.05, 0.1, 0.15, 0.2, 0.3), (0.1, 0.2, 0.3, 0.4, 0.5)))


def saturate(x: Floats, level: Level, rng: Generator) -> Floats:
    gain, offset = level.pick(
        ((0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)),
        ((0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)),
    )
    return _rescale_in_hsv(x, SATURATION, gain, offset)


def contrast(x: Floats, level: Level, rng: Generator) -> Floats:
    mean = x.mean((1, 2), keepdims=True)
    return np.asarray(mean + (x - mean) * level.pick((0.75, 0.5, 0.4, 0.3, 0.15), (0.4, 0.3, 0.2, 0.1, 0.05)))


def elastic_transform(x: Floats, level: Level, rng: Generator) -> Floats:
    amplitude, sigma, jitter = level.pick(
        ((0, 0, 2.56), (1.6, 6.4, 2.24), (2.56, 1.92, 1.92), (3.2, 1.28, 1.6), (3.2, 0.96, 0.96)),
        ((488, 170.8, 24.4), (488, 19.52, 48.8), (12.2, 2.44, 4.88), (17.08, 2.44, 4.88), (29.28, 2.44, 4.88)),
    )
    count, side = x.shape[:2]
    corners = (side // 2 + side // 3 * np.array([[1, 1], [1, -1], [-1, -1]])).astype(np.float32)
    moved = (corners + rng.uniform(-jitter, jitter, (count, 3, 2))).astype(np.float32)
    ripples = amplitude * gaussian(rng.uniform(-1, 1, (count, side, side, 2)), sigma, "reflect", cut=3)
    sources = (np.dstack(np.meshgrid(np.arange(side), np.arange(side))) + ripples).astype(np.float32)
    warped = []
    for image, target, source in zip(x.astype(np.float32), moved, sources, strict=True):
        affine = cv2.getAffineTransform(corners, target)
        sheared = cv2.warpAffine(image, affine, (side, side), borderMode=cv2.BORDER_REFLECT_101)
        warped.append(cv2.remap(sheared, source, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT))
    return np.stack(warped)


def pixelate(x: Floats, level: Level, rng: Generator) -> Floats:
    side = x.shape[1]
    coarse = int(side * level.pick((0.95, 0.9, 0.85, 0.75, 0.65), (0.6, 0.5, 0.4, 0.3, 0.25)))
    shrunk = (Image.fromarray(image).resize((coarse, coarse), Image.Resampling.BOX) for image in truncate(x))
    return np.array([image.resize((side, side), Image.Resampling.BOX) for image in shrunk], np.float64) / 255


def through_jpeg(pixels: Pixels, quality: int) -> Pixels:
    decoded = []
    for image in pixels:
        encoded = io.BytesIO()
        Image.fromarray(image).save(encoded, "JPEG", quality=quality)
        decoded.append(np.asarray(Image.open(encoded)))
    return np.stack(decoded)


def jpeg_compression(x: Floats, level: Level, rng: Generator) -> Floats:
    return through_jpeg(truncate(x), level.pick((80, 65, 58, 50, 40), (25, 18, 15, 10, 7))) / 255
