"""Records become tables: one for a stream and classifier, with a row for a method, its options and its sampler."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PureWindowsPath
from statistics import fmean
from typing import Any

from dtape_cli.analysis.paper import PaperFigure, paper_figure
from dtape_cli.diffusion.settings import DDPM
from dtape_cli.experiment.records import Record, row_key, table_key
from dtape_cli.method_names import METHODS
from dtape_cli.progress import log

SIDES = ("corrupted", "projected")
FIRST_ROWS = list(METHODS)


@dataclass
class Cell:
    mean: float | None
    spread: float | None  # the standard deviation over seeds
    best: bool = False


@dataclass
class Row:
    method: str
    sampler: str
    cells: dict[str, Cell]
    seconds: float | None
    paper: PaperFigure | None
    records: list[Record]  # one a seed


@dataclass
class Table:
    title: str
    rows: list[Row]

    @property
    def record(self) -> Record:
        """Any one of them says what the table is about."""
        return self.rows[0].records[0]

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0].cells)

    @property
    def is_distance(self) -> bool:
        return bool(self.record["kind"] == "adistance")

    @property
    def has_figures(self) -> bool:
        return any(row.cells["mean"].mean is not None for row in self.rows)

    @property
    def data(self) -> str:
        """Without folders, whichever slash they were written with: tables get published."""
        return PureWindowsPath(self.record["stream"]["data"]).name

    def subject(self, with_digests: bool = True) -> str:
        def marked(name: str, part: Record) -> str:
            return f"{name} [{part['digest'][:6]}]" if with_digests else name

        stream, classifier = self.record["stream"], self.record["classifier"]
        each = " each" if len(stream["shifts"]) > 1 else ""
        data = f"Data: {marked(self.data, stream)}, {stream['count']:,} images{each}."
        return f"{data} Classifier: {marked(classifier['name'], classifier)}." if classifier else data


def _mean(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else fmean(value for value in listed if value is not None)


def _by_corruption(parts: list[Record], measure: str, record: Record) -> dict[str, float | None]:
    groups: dict[str, list[float | None]] = {name: [] for name, _ in record["stream"]["shifts"]}
    for part in parts:
        groups[part["corruption"]].append(part[measure])
    return {name: _mean(values) for name, values in groups.items() if name}


def _values(record: Record) -> dict[str, dict[str, float | None]]:
    """The figures of each row that this record feeds."""
    result = record["result"]
    if record["kind"] == "adistance":
        rows = result["rows"]
        return {s: _by_corruption(rows, s, record) | {"mean": _mean(row[s] for row in rows)} for s in SIDES}
    is_gradual, rounds = record["stream"]["setting"] == "gradual", record["stream"]["rounds"]
    scored = [segment for segment in result["segments"] if not is_gradual or segment["severity"] == 5]
    values = _by_corruption(scored, "error", record) | {"mean": _mean(segment["error"] for segment in scored)}
    if is_gradual:
        values["all severities"] = _mean(segment["error"] for segment in result["segments"])
    for number in (1, rounds) if rounds > 1 else ():
        values[f"round {number}"] = _mean(segment["error"] for segment in scored if segment["round"] == number)
    return {record["method"]["label"]: values}


def _title(record: Record) -> str:
    stream = record["stream"]
    severities = sorted({severity for _, severity in stream["shifts"] if severity})
    details = [f"severity {', '.join(map(str, severities))}"] if severities else []
    if record["kind"] == "adistance":
        return ", ".join([f"A-distance to clean images, on {stream['setting']}", *details])
    if stream["setting"] == "gradual":
        details = ["scored at severity 5"]
    details.append(f"batch {stream['batch_size']}")
    details += [f"{stream['rounds']} rounds"] * (stream["rounds"] > 1)
    details += ["shuffled corruptions"] * (stream["order"] == "shuffled") + ["shuffled images"] * stream["shuffled"]
    return ", ".join([f"Error in %: {stream['setting']}", *details])


def _sampler(record: Record) -> str:
    if not (made := record["projection"]):
        return "none"
    details = [made["precision"]] if made["denoiser"] else []
    details += [] if made["diffusion"] in (None, DDPM) else [PureWindowsPath(made["diffusion"]).name]
    return ", ".join([made["label"], *details, *[f"seed {made['seed']}"] * (made["seed"] != 0)])


def _cell(values: list[float | None]) -> Cell:
    mean = _mean(values)
    if mean is None or len(values) < 2:
        return Cell(mean, None)
    return Cell(mean, math.sqrt(sum((v - mean) ** 2 for v in values if v is not None) / (len(values) - 1)))


def _tell_apart(rows: list[Row]) -> None:
    """Unlike runs can have like labels: another precision or version, an edited file, new weights under an old name."""
    alike = defaultdict(list)
    for row in rows:
        alike[row.method, row.sampler].append(row)
    for twins in (twins for twins in alike.values() if len(twins) > 1):
        precisions = [row.records[0]["method"].get("precision") for row in twins]
        versions = [f"version {row.records[0]['method'].get('version', 1)}" for row in twins]
        keys = [row_key(row.records[0])[:6] for row in twins]
        marks = next(marks for marks in (precisions, versions, keys) if len(set(marks)) == len(twins))
        for row, mark in zip(twins, marks, strict=True):
            row.method += f" [{mark}]"


def _mark_best(rows: list[Row]) -> None:
    for column in rows[0].cells if len(rows) > 1 else ():
        scored = [(row.cells[column], round(mean, 9)) for row in rows if (mean := row.cells[column].mean) is not None]
        for cell, mean in scored:
            cell.best = mean == min(other for _, other in scored)


def _place(row: Row) -> tuple[Any, ...]:
    name = row.records[0]["method"]["name"]
    return FIRST_ROWS.index(name) if name in FIRST_ROWS else len(FIRST_ROWS), row.method, row.sampler


def _single(record: Record) -> Table:
    """The table of this record alone. Building it touches every field that a report needs."""
    rows = [
        Row(name, _sampler(record), {column: _cell([value]) for column, value in values.items()},
            _mean([record["result"].get("seconds")]), paper_figure(record, name), [record])
        for name, values in _values(record).items()
    ]  # fmt: skip
    table = Table(_title(record), rows)
    _ = table.subject(), int(record["seed"])
    return table


def build_tables(records: Iterable[Record]) -> list[Table]:
    """Pools seeds, and nothing else."""
    titles: dict[str, str] = {}
    grouped: dict[str, dict[tuple[str, str], dict[int, Row]]] = defaultdict(lambda: defaultdict(dict))
    for record in sorted(records, key=lambda record: str(record.get("created"))):
        try:
            single = _single(record)
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            log.warning(f"Left out the broken record {record.get('path')} ({type(error).__name__}: {error}).")
            continue
        key = table_key(record)
        titles[key] = single.title
        for row in single.rows:
            grouped[key][row_key(record), row.method][record["seed"]] = row  # a repeated seed counts once

    tables = []
    for key, groups in grouped.items():
        rows = sorted((_pool([seeds[seed] for seed in sorted(seeds)]) for seeds in groups.values()), key=_place)
        _tell_apart(rows)
        _mark_best(rows)
        tables.append(Table(titles[key], rows))
    return sorted(tables, key=lambda table: table.is_distance)


def _pool(seeds: list[Row]) -> Row:
    first = seeds[0]
    # Seeds that changed nothing are one run repeated, and a spread of zero would claim a certainty that it lacks.
    distinct = seeds if any(row.cells != first.cells for row in seeds) else [first]
    cells = {column: _cell([row.cells[column].mean for row in distinct]) for column in first.cells}
    seconds = _mean(row.seconds for row in seeds)
    return Row(first.method, first.sampler, cells, seconds, first.paper, [row.records[0] for row in seeds])
