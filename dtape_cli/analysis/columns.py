"""What one record puts into the columns of its table."""

from collections.abc import Iterable
from statistics import fmean

from dtape_cli.experiment.records import Record

SIDES = ("corrupted", "projected")

Values = dict[str, float | None]


def mean_of(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else fmean(value for value in listed if value is not None)


def _parts(record: Record) -> list[Record]:
    parts: list[Record] = record["result"]["rows" if record["kind"] == "adistance" else "segments"]
    return parts


def segments_by_column(record: Record) -> dict[str, list[int]]:
    """A column is the mean of these."""
    stream, parts = record["stream"], _parts(record)
    is_gradual = stream["setting"] == "gradual"
    scored = [number for number, part in enumerate(parts) if not is_gradual or part["severity"] == 5]
    columns: dict[str, list[int]] = {name: [] for name, _ in stream["shifts"] if name}
    for number in scored if columns else ():
        columns[parts[number]["corruption"]].append(number)
    columns["mean"] = scored
    if is_gradual:
        columns["all severities"] = list(range(len(parts)))
    rounds = stream.get("rounds", 1)
    for one in (1, rounds) if rounds > 1 else ():
        columns[f"round {one}"] = [number for number in scored if parts[number]["round"] == one]
    return columns


def values_by_row(record: Record) -> dict[str, Values]:
    """A run feeds one row, and an A-distance two."""
    parts, columns = _parts(record), segments_by_column(record)
    keys = {side: side for side in SIDES} if record["kind"] == "adistance" else {record["method"]["label"]: "error"}
    return {
        row: {column: mean_of(parts[number][key] for number in numbers) for column, numbers in columns.items()}
        for row, key in keys.items()
    }


def further_measures(record: Record) -> Values:
    """None for those that the run, or its release, did not give."""
    scored = [_parts(record)[number] for number in segments_by_column(record)["mean"]]
    calibration = {key.upper(): mean_of(part.get(key) for part in scored) for key in ("ece", "nll")}
    return {"mCE": mean_of([record["result"].get("mce")])} | calibration
