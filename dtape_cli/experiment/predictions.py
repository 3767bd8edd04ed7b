"""Predictions, and the pictures to label, as CSV files in the input's own order."""

import csv
import io
from collections.abc import Iterable, Sequence

from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.classes import Classes
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.pixels import Rows
from dtape_cli.experiment.outcome import NO_PREDICTION, Outcome
from dtape_cli.experiment.streams import Stream
from dtape_cli.text import spreadsheet_text

Columns = dict[str, Sequence[object]]


def _as_csv(parts: Iterable[Columns]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    for columns in parts:
        if not text.tell():
            writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
    return text.getvalue().encode(errors="replace")


def _images(dataset: Dataset, shift: Shift, rows: Rows) -> Columns:
    files = dataset.source.paths(shift)
    # "./" keeps a spreadsheet from running a name such as =x.png, and it is still the file's path.
    return {"path": [spreadsheet_text(files[row], guard="./") for row in rows]} if files else {"index": rows.tolist()}


def _outputs(labels: list[int], classes: Classes) -> list[int | None]:
    return [None if label < 0 else classes.output(label) for label in labels]


def _guesses(labels: list[int], confidences: list[float], classes: Classes, suffix: str = "") -> Columns:
    outputs = _outputs(labels, classes)
    shown = ["" if label < 0 else f"{value:.4f}" for label, value in zip(labels, confidences, strict=True)]
    columns: Columns = {f"prediction{suffix}": outputs, f"confidence{suffix}": shown}
    if classes.names:
        names = ["" if output is None else classes.names.get(output, "") for output in outputs]
        columns[f"class_name{suffix}"] = [spreadsheet_text(name) for name in names]
    return columns


def _segment(dataset: Dataset, stream: Stream, outcome: Outcome, classes: Classes, number: int) -> Columns:
    (shift, repeat), count = stream.segments[number], len(dataset)
    predictions = outcome.predictions[number]
    is_unread = predictions == NO_PREDICTION
    columns = _images(dataset, shift, dataset.rows)
    columns |= _guesses(predictions.tolist(), outcome.confidences[number].tolist(), classes)
    if shift.corruption:
        columns |= {"corruption": [spreadsheet_text(shift.corruption)] * count, "severity": [shift.severity] * count}
    if stream.rounds > 1:
        columns["round"] = [repeat] * count
    if outcome.frozen is not None:
        columns["frozen_prediction"] = _outputs(outcome.frozen[number].tolist(), classes)
    if classes.labels is not None:
        columns["label"] = _outputs(classes.labels[dataset.rows].tolist(), classes)
    if outcome.runners_up is not None and outcome.their_confidences is not None:
        ranks = zip(outcome.runners_up[number].T, outcome.their_confidences[number].T, strict=True)
        for rank, (labels, confidences) in enumerate(ranks, 2):
            labels = labels.masked_fill(is_unread, NO_PREDICTION)
            columns |= _guesses(labels.tolist(), confidences.tolist(), classes, f"_{rank}")
    if is_unread.any():
        columns["note"] = ["unreadable" if one else "" for one in is_unread.tolist()]
    return columns


def predictions_csv(dataset: Dataset, stream: Stream, outcome: Outcome, classes: Classes) -> bytes:
    corruptions = [shift.corruption for shift in stream.shifts]
    segments = sorted(enumerate(stream.segments), key=lambda s: (s[1].round, corruptions.index(s[1].shift.corruption)))
    return _as_csv(_segment(dataset, stream, outcome, classes, number) for number, _ in segments)


def to_label_csv(dataset: Dataset, positions: Rows) -> bytes:
    """It shows no prediction, which would sway whoever labels."""
    return _as_csv([_images(dataset, Shift(), dataset.rows[positions]) | {"label": [""] * len(positions)}])
