"""The figures that a run ends with."""

from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray

from dtape_cli.adapter.adapter import Adapter
from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import batch_norms
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.pixels import Rows
from dtape_cli.devices import to_tensor
from dtape_cli.experiment.measures import calibration_error
from dtape_cli.experiment.outcome import NO_PREDICTION, Outcome
from dtape_cli.experiment.records import Record
from dtape_cli.experiment.streams import Stream
from dtape_cli.methods.plus.drift import read
from dtape_cli.methods.plus.judging import FAR, QUIET


def wrong_pictures(outcome: Outcome, labels: Rows) -> list[NDArray[np.bool_]]:
    """For each segment, among the pictures that could be read."""
    return [(predicted != labels)[predicted != NO_PREDICTION] for predicted in outcome.predictions.numpy()]


def _segments(outcome: Outcome, stream: Stream, labels: Rows | None) -> list[Record]:
    wrong = [] if labels is None else wrong_pictures(outcome, labels)
    segments = []
    for number, segment in enumerate(stream.segments):
        is_read = outcome.predictions[number] != NO_PREDICTION
        count = int(is_read.sum())
        figures: Record = {"error": None}
        if wrong:
            figures["error"] = 100 * int(wrong[number].sum()) / count
            figures["ece"] = calibration_error(outcome.confidences[number, is_read].numpy(), wrong[number])
        if wrong and outcome.losses is not None:
            figures["nll"] = float(outcome.losses[number, is_read].double().mean())
        segments.append({**segment.shift._asdict(), "round": segment.round, "count": count} | figures)
    return segments


def summarise(outcome: Outcome, adapter: Adapter, stream: Stream, labels: Rows | None) -> Record:
    segments = _segments(outcome, stream, labels)

    def mean(some: list[Record]) -> float | None:
        return None if labels is None else fmean(segment["error"] for segment in some)

    result = {"method": adapter.recipe.method.name, "setting": stream.setting, "mean_error": mean(segments)}
    if stream.setting == "gradual":
        result["mean_error_at_5"] = mean([segment for segment in segments if segment["severity"] == 5])
    watched, images = adapter.health, sum(segment["count"] for segment in segments)
    health = {"agreement": watched.agreement, "spread": watched.spread, "collapsed": watched.collapsed}
    return result | {
        "seconds": outcome.seconds,
        "segments": segments,
        "health": health if adapter.method.adapts else None,
        "parts": {part: 100 * count / images for part, count in outcome.parts.items()},
    }


@torch.no_grad()
def measure_drift(classifier: Classifier, dataset: Dataset) -> Record:
    """How far a sample's statistics are from those that BatchNorm stored in training. Without it, nothing tells."""
    sample = dataset.sample(Shift())
    if not batch_norms(classifier) or len(sample) < 2:
        return {"drift": None, "drift_is": "unknown"}
    reading = read(classifier, to_tensor(sample, classifier.mean.device))
    # An unusual mix of classes moves the statistics too, and heavy augmentation in training leaves them apart.
    least = QUIET / 2 if reading.has_drifted else FAR
    level = "large" if reading.has_drifted and reading.distance > FAR else "some"
    return {"drift": reading.distance, "drift_is": level if reading.distance > least else "little"}
