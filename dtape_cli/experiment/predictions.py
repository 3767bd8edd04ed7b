"""The predictions, as a CSV file in the input's own order."""

import csv
import io

from dtape_cli.datasets.base import Dataset
from dtape_cli.experiment.loop import Outcome
from dtape_cli.experiment.streams import Stream
from dtape_cli.files import Output, atomic_file
from dtape_cli.text import spreadsheet_text


def write_predictions(
    output: Output, dataset: Dataset, stream: Stream, outcome: Outcome, names: dict[int, str]
) -> None:
    files, is_benchmark = dataset.source.paths, bool(dataset.source.corruptions)
    header = ["path" if files else "index", "prediction", "confidence"]
    header += ["class_name"] * bool(names) + ["corruption", "severity"] * is_benchmark + ["round"] * (stream.rounds > 1)
    # "./" keeps a spreadsheet from running a name such as =x.png, and it is still the file's path.
    inputs = [spreadsheet_text(files[row], guard="./") if files else row for row in dataset.rows.tolist()]
    corruptions = [shift.corruption for shift in stream.shifts]
    segments = sorted(enumerate(stream.segments), key=lambda s: (s[1].round, corruptions.index(s[1].shift.corruption)))

    with atomic_file(output.path, output.overwrite) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        writer = csv.writer(text)
        writer.writerow(header)
        for number, segment in segments:
            where = [*(segment.shift if is_benchmark else ()), *[segment.round] * (stream.rounds > 1)]
            results = zip(
                inputs, outcome.predictions[number].tolist(), outcome.confidences[number].tolist(), strict=True
            )
            for source, prediction, confidence in results:
                name = [spreadsheet_text(names.get(prediction, ""))] if names else []
                writer.writerow([source, prediction, f"{confidence:.4f}", *name, *where])
        text.detach()  # flushes, and leaves the file open for its rename
