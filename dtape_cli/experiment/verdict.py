"""Does adapting help these pictures? Only those on which the two predictions differ can tell."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dtape_cli.datasets.classes import UNLABELLED, Classes
from dtape_cli.datasets.pixels import Rows
from dtape_cli.experiment.intervals import paired_interval
from dtape_cli.experiment.outcome import NO_PREDICTION
from dtape_cli.experiment.records import Record

MOST_TO_LABEL = 40
CLASSES_SHOWN = 3
FEWEST_FOR_CHANCE = 10  # labels

Mask = NDArray[np.bool_]


@dataclass
class Comparison:
    """Each has one entry a position. Labelled pictures must be a random sample of the changed, or of the others."""

    frozen: Rows
    adapted: Rows
    labels: Rows

    @cached_property
    def is_read(self) -> Mask:
        return np.asarray(self.adapted != NO_PREDICTION)

    @cached_property
    def is_changed(self) -> Mask:
        return np.asarray(self.is_read & (self.frozen != self.adapted))

    @cached_property
    def is_labelled(self) -> Mask:
        return np.asarray(self.is_read & (self.labels != UNLABELLED))

    @property
    def is_fixed(self) -> Mask:
        return np.asarray(self.is_changed & (self.adapted == self.labels))

    @property
    def is_broken(self) -> Mask:
        return np.asarray(self.is_changed & (self.frozen == self.labels))

    def to_label(self) -> Rows:
        """Positions, drawn without regard to any labels that are known."""
        return np.sort(np.random.default_rng(0).permutation(np.flatnonzero(self.is_changed))[:MOST_TO_LABEL])

    def error(self, predictions: Rows) -> float | None:
        """In percent, for the whole set. That takes labels on both the changed pictures and the others."""
        wrong = 0.0
        for stratum in (self.is_changed, self.is_read & ~self.is_changed):
            sample = stratum & self.is_labelled
            if stratum.any() and not sample.any():
                return None
            wrong += (predictions != self.labels)[sample].sum() * stratum.sum() / max(1, int(sample.sum()))
        return float(100 * wrong / self.is_read.sum())

    def change(self) -> tuple[float, float, float] | None:
        """Of the error, in points: the estimate and its interval."""
        count, changed = int(self.is_read.sum()), int(self.is_changed.sum())
        judged = int((self.is_changed & self.is_labelled).sum())
        fixed, broken = int(self.is_fixed.sum()), int(self.is_broken.sum())
        if not self.is_labelled.any() or (changed and not judged):
            return None
        out_of, share = (count, 1.0) if judged == changed else (judged, changed / count)
        low, high = paired_interval(fixed, broken, out_of)
        return 100 * share * (broken - fixed) / out_of, 100 * share * low, 100 * share * high


def _says(change: tuple[float, float, float] | None) -> str:
    if change is None:
        return "unknown"
    _, low, high = change
    if high < 0:
        return "helps"
    return "hurts" if low > 0 else "no clear difference"


def _classes_that_changed(comparison: Comparison, classes: Classes) -> list[Record]:
    fixed, broken = (Counter(comparison.labels[mask].tolist()) for mask in (comparison.is_fixed, comparison.is_broken))
    labels = sorted(fixed | broken, key=lambda label: (-abs(fixed[label] - broken[label]), label))
    most = [label for label in labels[:CLASSES_SHOWN] if fixed[label] != broken[label]]
    return [{"class": classes.short_name(label), "fixed": fixed[label], "broken": broken[label]} for label in most]


def _is_near_chance(errors: list[float | None], labelled: int, outputs: int) -> bool:
    if None in errors or labelled < FEWEST_FOR_CHANCE:
        return False
    accuracy = 1 - min(error for error in errors if error is not None) / 100
    return accuracy <= 1 / outputs + min(0.1, 0.01 + 2 / outputs)


def verdict(comparison: Comparison, classes: Classes, outputs: int) -> Record:
    """Errors and shares are in percent. `fixed` and `broken` count labelled pictures."""
    count, labelled = int(comparison.is_read.sum()), int(comparison.is_labelled.sum())
    errors = [comparison.error(predictions) for predictions in (comparison.frozen, comparison.adapted)]
    change = comparison.change()
    return {
        "says": _says(change),
        "images": count,
        "unreadable": len(comparison.adapted) - count,
        "labelled": labelled,
        "changed": 100 * int(comparison.is_changed.sum()) / count,
        "frozen_error": errors[0],
        "adapted_error": errors[1],
        "fixed": int(comparison.is_fixed.sum()) if labelled else None,
        "broken": int(comparison.is_broken.sum()) if labelled else None,
        "change": change[0] if change else None,
        "interval": list(change[1:]) if change else None,
        "classes": _classes_that_changed(comparison, classes),
        "near_chance": _is_near_chance(errors, labelled, outputs),
    }
