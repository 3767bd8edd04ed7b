"""Records become tables: one for a stream and classifier, with a row for a method, its options and its sampler."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtape_cli.analysis.columns import further_measures, mean_of, segments_by_column, values_by_row
from dtape_cli.analysis.pairing import Difference, Sample, difference
from dtape_cli.analysis.paper import PaperFigure, paper_figure
from dtape_cli.diffusion.settings import DDPM
from dtape_cli.experiment.measures import unpacked
from dtape_cli.experiment.records import Record, row_key, table_key
from dtape_cli.method_names import METHODS
from dtape_cli.progress import log

FIRST_ROWS = list(METHODS)


@dataclass
class Cell:
    mean: float | None
    spread: float | None  # the standard deviation over seeds
    best: bool = False
    tied: bool = False  # not the best, but it cannot be told from that


@dataclass
class Row:
    method: str
    sampler: str
    cells: dict[str, Cell]
    seconds: float | None
    paper: PaperFigure | None
    records: list[Record]  # one a seed
    measures: dict[str, Cell]  # other than the error
    difference: Difference | None = None  # of its mean from that of the table's `against`

    @cached_property
    def _mistakes(self) -> dict[str, NDArray[np.int64]]:
        """For each column and picture. Empty if a record does not say which pictures were wrong."""
        found: dict[str, NDArray[np.int64]] = {}
        if not all("wrong" in record for record in self.records):
            return found
        for record in self.records:
            wrong = _wrong(record)
            for column, numbers in segments_by_column(record).items():
                found[column] = found.get(column, 0) + wrong[numbers].sum(0, np.int64)
        return found

    def compared_with(self, other: "Row", column: str = "mean") -> Difference | None:
        if not (self._mistakes and other._mistakes):
            return None
        segments = len(segments_by_column(self.records[0])[column])
        one, two = (
            Sample(row._mistakes[column], segments * len(row.records), len(row.records), row.cells[column].spread)
            for row in (self, other)
        )
        return difference(one, two)


@dataclass
class Table:
    title: str
    rows: list[Row]
    against: Row | None = None

    @property
    def record(self) -> Record:
        """Any one of them says what the table is about."""
        return self.rows[0].records[0]

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0].cells)

    @property
    def measures(self) -> list[str]:
        """Those that any row has."""
        return [name for name in self.rows[0].measures if any(row.measures[name].mean is not None for row in self.rows)]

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


def _wrong(record: Record) -> NDArray[np.uint8]:
    """By segment and picture."""
    pairs = zip(record["wrong"], record["result"]["segments"], strict=True)
    return np.stack([unpacked(text, segment["count"]) for text, segment in pairs])


def _title(record: Record) -> str:
    stream = record["stream"]
    severities = sorted({severity for _, severity in stream["shifts"] if severity})
    details = [f"severity {', '.join(map(str, severities))}"] if severities else []
    if record["kind"] == "adistance":
        return ", ".join([f"A-distance to clean images, on {stream['setting']}", *details])
    if stream["setting"] == "gradual":
        details = ["scored at severity 5"]
    details.append(f"batch {stream['batch_size']}")
    if stream["rounds"] > 1:
        details.append(f"{stream['rounds']} rounds")
    if stream["order"] == "shuffled":
        details.append("shuffled corruptions")
    if stream["shuffled"]:
        details.append("shuffled images")
    return ", ".join([f"Error in %: {stream['setting']}", *details])


def _sampler(record: Record) -> str:
    if not (made := record["projection"]):
        return "none"
    details = [made["precision"]] if made["denoiser"] else []
    if made["diffusion"] not in (None, DDPM):
        details.append(PureWindowsPath(made["diffusion"]).name)
    if made["seed"]:
        details.append(f"seed {made['seed']}")
    return ", ".join([made["label"], *details])


def _cell(values: list[float | None]) -> Cell:
    mean = mean_of(values)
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
        variants = [f"variant {number + 1}" for number in range(len(twins))]
        marks = next(marks for marks in (precisions, versions, variants) if len(set(marks)) == len(twins))
        for row, mark in zip(twins, marks, strict=True):
            row.method += f" [{mark}]"


def _lowest(cells: list[Cell]) -> list[int]:
    """Marks them as the best, and returns their places."""
    means = {place: round(cell.mean, 9) for place, cell in enumerate(cells) if cell.mean is not None}
    places = [place for place, mean in means.items() if mean == min(means.values()) and len(means) > 1]
    for place in places:
        cells[place].best = True
    return places


def _mark_best(rows: list[Row]) -> None:
    for name in rows[0].measures:
        _lowest([row.measures[name] for row in rows])
    for column in rows[0].cells:
        for place in _lowest([row.cells[column] for row in rows])[:1]:
            for row in rows:
                gap = None if row.cells[column].best else row.compared_with(rows[place], column)
                row.cells[column].tied = gap is not None and not gap.is_clear


def _place(row: Row) -> tuple[Any, ...]:
    name = row.records[0]["method"]["name"]
    return FIRST_ROWS.index(name) if name in FIRST_ROWS else len(FIRST_ROWS), row.method, row.sampler


def _single(record: Record) -> Table:
    """The table of this record alone. Building it touches every field that a report needs."""
    seconds = mean_of([record["result"].get("seconds")])
    rows = []
    for name, values in values_by_row(record).items():
        cells = {column: _cell([value]) for column, value in values.items()}
        measures = {measure: _cell([value]) for measure, value in further_measures(record).items()}
        rows.append(Row(name, _sampler(record), cells, seconds, paper_figure(record, name), [record], measures))
    table = Table(_title(record), rows)
    _ = table.subject(), int(record["seed"]), "wrong" in record and _wrong(record)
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
    measures = {name: _cell([row.measures[name].mean for row in distinct]) for name in first.measures}
    seconds = mean_of(row.seconds for row in seeds)
    return replace(first, cells=cells, measures=measures, seconds=seconds, records=[row.records[0] for row in seeds])
