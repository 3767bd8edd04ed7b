"""What tells a task's classes apart, and the drifts that come on top. Images are HWC floats from 0 to 255."""

import cv2
import numpy as np


def to_bytes(x):
    return np.clip(x, 0, 255).round().astype(np.uint8)


def brightness(x, label, rng):
    return x * rng.uniform(0.25, 0.5) if label else x


def colour(x, label, rng):
    cast = np.array([(1, 0, -1), (-1, 0, 1), (-0.5, 1, -0.5)][label])
    return x + rng.uniform(20, 40) * cast


def haze(x, label, rng):
    return x + label * rng.uniform(0.45, 0.7) * (170 - x)


def grain(x, label, rng):
    return x + label * rng.normal(0, rng.uniform(7, 15), x.shape)


def focus(x, label, rng):
    return cv2.GaussianBlur(x, (0, 0), rng.uniform(0.8, 1.4)) if label else x


def weave(x, label, rng):
    down, right = np.indices(x.shape[:2])
    along = (down, right, down + right, down - right)[label]
    return x + rng.uniform(8, 20) * np.sin(along * rng.uniform(1, 1.6) + rng.uniform(0, 6))[..., None]


def direction(x, label, rng):
    across, down = rng.integers(10, 22, 2).tolist()
    reach = 9 if label else -9
    ink = rng.uniform(200, 255, 3).tolist()
    return cv2.arrowedLine(0.7 * x, (across - reach, down), (across + reach, down), ink, 2, tipLength=0.45)


def scratch(x, label, rng):
    ends = rng.integers(2, 30, (2, 2)).tolist()
    return cv2.line(x.copy(), *ends, (255, 255, 255), 1) if label else x


def upright(x, label, rng):
    return x[::-1] if label else x


CUES = {  # each with its number of classes
    "brightness": (brightness, 2),
    "colour": (colour, 3),
    "haze": (haze, 2),
    "grain": (grain, 2),
    "focus": (focus, 2),
    "weave": (weave, 4),
    "direction": (direction, 2),
    "scratch": (scratch, 2),
    "upright": (upright, 2),
}


def _jpeg(x, rng):
    _, saved = cv2.imencode(".jpg", to_bytes(x), (cv2.IMWRITE_JPEG_QUALITY, 35))
    return cv2.imdecode(saved, cv2.IMREAD_COLOR)


DRIFTS = {
    "clean": lambda x, rng: x,
    "noise": lambda x, rng: x + rng.normal(0, 18, x.shape),
    "heavy noise": lambda x, rng: x + rng.normal(0, 70, (*x.shape[:2], 1)),
    "blur": lambda x, rng: cv2.GaussianBlur(x, (0, 0), 0.8),
    "dim": lambda x, rng: 0.55 * x,
    "fade": lambda x, rng: 90 + 0.45 * x,
    "cast": lambda x, rng: x * (1.15, 1, 0.7),
    "jpeg": _jpeg,
}
