"""Measures of a segment beside its error: calibration, mCE, and which pictures were wrong."""

import base64
from collections import defaultdict
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from dtape_cli.datasets.names import CORRUPTIONS, SEVERITIES
from dtape_cli.experiment.records import Record

BINS = 15
# AlexNet's errors on ImageNet-C, as means over the five severities (Hendrycks and Dietterich, 2019).
ALEXNET = dict(zip(CORRUPTIONS, (
    88.6428, 89.4468, 92.2640, 81.9880, 82.6268, 78.5948, 79.8360, 86.6816,
    82.6572, 81.9324, 56.4592, 85.3204, 64.6056, 71.7840, 60.6500,
), strict=True))  # fmt: skip


def calibration_error(confidences: NDArray[np.float32], is_wrong: NDArray[np.bool_]) -> float:
    """The expected calibration error (ECE) over bins of equal width, in percent."""
    bins = np.ceil(confidences * BINS).astype(np.int64)
    gaps = np.bincount(bins, confidences - ~is_wrong)
    return 100 * float(np.abs(gaps).sum()) / len(bins)


def mean_corruption_error(segments: list[Record]) -> float | None:
    """None unless each corruption is one of the fifteen, and came at all five severities."""
    errors: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for segment in segments:
        errors[segment["corruption"]][segment["severity"]].append(segment["error"])
    if not all(name in ALEXNET and len(levels) == len(SEVERITIES) for name, levels in errors.items()):
        return None
    return 100 * fmean(fmean(map(fmean, levels.values())) / ALEXNET[name] for name, levels in errors.items())


def packed(is_wrong: NDArray[np.bool_]) -> str:
    return base64.b64encode(np.packbits(is_wrong).tobytes()).decode()


def unpacked(text: str, count: int) -> NDArray[np.uint8]:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8))[:count].reshape(count)
