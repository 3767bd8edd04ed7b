"""Labels for some or all images, from a table as a spreadsheet saves it."""

import csv
import io
import math
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.class_names import ClassNames
from dtape_cli.datasets.classes import UNLABELLED, Classes, outputs_by_name
from dtape_cli.errors import UserError, first_line
from dtape_cli.progress import log
from dtape_cli.text import as_utf8, read_text

SEPARATORS = ",;\t|"
MOST_SHOWN = 5


class Entry(NamedTuple):
    line: int
    image: str
    label: str


def _number_below(end: float, text: str) -> int | None:
    """A whole one. A column with gaps is often saved as decimals."""
    with suppress(ValueError):
        number = float(text.removesuffix(",0"))
        if number.is_integer() and 0 <= number < end:
            return int(number)
    return None


def _entries(path: Path) -> tuple[str, list[Entry]]:
    """What names the images, and the rows that have a label. Anything above the header is a title."""
    text = read_text(path)
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for cells in reader:
            header = [cell.strip().casefold() for cell in cells]
            key = "path" if "path" in header else "index"
            if key not in header or "label" not in header:
                continue
            if header.count(key) > 1 or header.count("label") > 1:
                raise UserError(f"{path} has two columns called 'label', or two called '{key}'. Rename one.")
            entries = []
            for cells in reader:
                row = dict(zip(header, map(str.strip, cells), strict=False))
                if row.get("label") and [cell.casefold() for cell in row.values()] != list(row):  # a repeated header
                    entries.append(Entry(reader.line_num, row.get(key, ""), row["label"]))
            return key, entries
    raise UserError(f"{path} has no header with the columns 'label' and either 'path' or 'index'. Add that row.")


def _comparable(path: str) -> str:
    return unicodedata.normalize("NFC", PureWindowsPath(as_utf8(path)).as_posix())


class _Finder:
    """A path goes on from the data's folder, or from any above it. A file's name alone will do, if it is unique."""

    def __init__(self, source: Source) -> None:
        self._above = [part.casefold() for part in Path(source.name).parts]
        self._exact: dict[str, int] = {}
        self._folded: dict[str, set[int]] = defaultdict(set)
        self._names: dict[str, set[int]] = defaultdict(set)
        for row, file in enumerate(map(_comparable, source.paths(Shift()) or ())):
            self._exact[file] = row
            self._folded[file.casefold()].add(row)
            self._names[file.rpartition("/")[2].casefold()].add(row)

    def rows(self, written: str) -> set[int]:
        path = _comparable(written)
        if path in self._exact:
            return {self._exact[path]}
        parts = path.casefold().split("/")
        starts = [0, *(number + 1 for number, part in enumerate(parts) if part == self._above[-1])]
        for start in starts:
            if found := self._folded.get("/".join(parts[start:])):
                return found
        return self._names.get(path.casefold(), set())


def _rows_of(entries: list[Entry], key: str, source: Source, path: Path) -> dict[Entry, int]:
    if key == "path" and not source.has_files:
        raise UserError(f"{source.name} is an array, so {path} must name its images by 'index', from 0.")
    finder, found = _Finder(source), {}
    for entry in entries:
        if key == "path":
            rows = finder.rows(entry.image)
        else:
            number = _number_below(source.count, entry.image)
            rows = set() if number is None else {number}
        if len(rows) > 1:
            raise UserError(f"Line {entry.line} of {path}: '{entry.image}' fits {len(rows)} images. Give its folder.")
        if rows:
            found[entry] = min(rows)
    strays = [f"line {entry.line} ('{entry.image}')" for entry in entries if entry not in found]
    if strays:
        rest = f", and {len(strays) - MOST_SHOWN:,} more" if len(strays) > MOST_SHOWN else ""
        message = f"In {path}, these rows match no picture of {source.name}: {', '.join(strays[:MOST_SHOWN])}{rest}."
        if not found:
            raise UserError(f"{message} Write each {key} as `predictions` does.")
        log.warning(message)
    return found


def _outputs_of(entries: list[Entry], outputs: int, names: ClassNames | None, path: Path) -> Classes:
    """Its `folders` give the output of each label as written."""
    written = sorted({entry.label for entry in entries})
    if names and (by_name := outputs_by_name(written, names)):
        return Classes(None, names.shown, by_name)
    found: dict[str, int] = {}
    for label in written:
        number = _number_below(outputs, label)
        found |= (outputs_by_name([label], names) or {}) if number is None else {label: number}
    if len(found) == len(written):
        return Classes(None, names.shown if names else {}, found)

    distinct = sorted({label.casefold() for label in written})
    are_words = all(_number_below(math.inf, label) is None for label in written)
    if names is None and len(distinct) == outputs and are_words:
        in_order = {label: distinct.index(label.casefold()) for label in written}
        return Classes(None, dict(enumerate(distinct)), in_order, "sorted order")
    unknown = next(entry for entry in entries if entry.label not in found)
    known = f"in {names.origin}" if names else "known as a name (`classes` gives the names)"
    raise UserError(
        f"Line {unknown.line} of {path}: the label '{unknown.label}' is neither {known} nor an output from 0 to "
        f"{outputs - 1}. Mend it, or leave it empty."
    )


def read_labels(path: Path, source: Source, outputs: int, names: ClassNames | None) -> Classes:
    try:
        key, entries = _entries(path)
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV file ({first_line(error)}). Save it as one.") from error
    if not entries:
        raise UserError(f"The column 'label' of {path} is empty. Fill in a class's name or number for some images.")
    rows = _rows_of(entries, key, source, path)
    classes = _outputs_of(list(rows), outputs, names, path)
    labels = np.full(source.count, UNLABELLED)
    for entry, row in rows.items():
        output = classes.folders[entry.label]
        if labels[row] not in (UNLABELLED, output):
            raise UserError(f"Line {entry.line} of {path} gives '{entry.image}' a second, other label. Keep one.")
        labels[row] = output
    if classes.rule:
        log.info(f"Labels as outputs, by {classes.rule}: {', '.join(f'{v} = {k}' for k, v in classes.names.items())}.")
    return replace(classes, labels=labels, folders={})
