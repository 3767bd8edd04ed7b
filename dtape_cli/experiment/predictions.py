"""The predictions, as a CSV file in the input's own order."""

import csv
import io

from dtape_cli.datasets.classes import Classes
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.experiment.loop import Outcome
from dtape_cli.experiment.streams import Stream
from dtape_cli.text import spreadsheet_text


def _columns(
    dataset: Dataset, stream: Stream, outcome: Outcome, classes: Classes, number: int
) -> dict[str, list[object]]:
    """For one segment."""
    segment, rows = stream.segments[number], dataset.rows.tolist()
    files = dataset.source.paths(segment.shift)
    predictions = [classes.output(label) for label in outcome.predictions[number].tolist()]
    # "./" keeps a spreadsheet from running a name such as =x.png, and it is still the file's path.
    columns: dict[str, list[object]] = {"index": rows}
    if files:
        columns = {"path": [spreadsheet_text(files[row], guard="./") for row in rows]}
    columns["prediction"] = [*predictions]
    columns["confidence"] = [f"{confidence:.4f}" for confidence in outcome.confidences[number].tolist()]
    if classes.names:
        columns["class_name"] = [spreadsheet_text(classes.names.get(output, "")) for output in predictions]
    if segment.shift.corruption:
        columns["corruption"] = [spreadsheet_text(segment.shift.corruption)] * len(rows)
        columns["severity"] = [segment.shift.severity] * len(rows)
    if stream.rounds > 1:
        columns["round"] = [segment.round] * len(rows)
    return columns


def predictions_csv(dataset: Dataset, stream: Stream, outcome: Outcome, classes: Classes) -> bytes:
    corruptions = [shift.corruption for shift in stream.shifts]
    segments = sorted(enumerate(stream.segments), key=lambda s: (s[1].round, corruptions.index(s[1].shift.corruption)))
    text = io.StringIO()
    writer = csv.writer(text)
    for number, _ in segments:
        columns = _columns(dataset, stream, outcome, classes, number)
        if not text.tell():
            writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
    return text.getvalue().encode(errors="surrogateescape")
