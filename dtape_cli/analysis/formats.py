"""Tables as Markdown, LaTeX, CSV and JSON. Names that come from users stay text in each."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import asdict
from typing import Any, NamedTuple

from dtape_cli.analysis.tables import Cell, Row, Table
from dtape_cli.text import printable, spreadsheet_text

SHORT_NAMES = {"gaussian_noise": "gauss", "gaussian_blur": "gauss blur", "brightness": "bright", "pixelate": "pixel"}
TEXT_COLUMNS = 2
MOST_IN_A_LABEL = 100  # characters
NOT_COMPARABLE = "†"
LATEX_SYMBOLS = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "†": r"\dag{}",
} | {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}  # fmt: skip
LATEX_ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0308": '"',
    "\u030a": "r",
    "\u030c": "v",
    "\u0327": "c",
}


class Entry(NamedTuple):
    text: str
    best: bool = False


def short_name(column: str) -> str:
    return SHORT_NAMES.get(column, column.partition("_")[0])


def _figure(cell: Cell, digits: int) -> Entry:
    if cell.mean is None:
        return Entry("-")
    spread = "" if cell.spread is None else f" ± {cell.spread:.{digits}f}"
    return Entry(f"{cell.mean:.{digits}f}{spread}", cell.best or cell.tied)


def _difference(row: Row) -> Entry:
    return Entry("{:+.1f} [{:+.1f}, {:+.1f}]".format(*row.difference) if row.difference else "-")


def _paper(row: Row, digits: int) -> Entry:
    if row.paper is None:
        return Entry("-")
    return Entry(f"{row.paper.mean:.{digits}f}{'' if row.paper.comparable else NOT_COMPARABLE}")


def grid(table: Table, with_time: bool = True) -> list[list[Entry]]:
    """The header, then the rows."""
    rows, digits = table.rows, 2 if table.is_distance else 1
    columns = [
        ("images" if table.is_distance else "method", [Entry(printable(row.method)) for row in rows]),
        ("sampler", [Entry(printable(row.sampler)) for row in rows]),
    ]
    for name in table.columns:
        columns.append((printable(short_name(name)), [_figure(row.cells[name], digits) for row in rows]))
    if table.against:
        columns.append((printable(f"vs {table.against.method}"), [_difference(row) for row in rows]))
    for name in table.measures:
        columns.append((name, [_figure(row.measures[name], 2 if name == "NLL" else 1) for row in rows]))
    if any(row.paper for row in rows):
        columns.append(("paper", [_paper(row, digits) for row in rows]))
    columns.append(("seeds", [Entry(str(len(row.records))) for row in rows]))
    if with_time and not table.is_distance:
        columns.append(("seconds", [Entry(f"{row.seconds or 0:.1f}") for row in rows]))
    return [list(line) for line in zip(*([Entry(name), *entries] for name, entries in columns), strict=True)]


def labels(tables: list[Table]) -> list[str]:
    """A name for each, for LaTeX to refer to and for its chart's file."""
    counts: Counter[str] = Counter()
    found = []
    for table in tables:
        classifier = (table.record["classifier"] or {}).get("name", "")
        words = re.findall("[a-z0-9]+", f"{table.data} {classifier} {table.record['stream']['setting']}".lower())
        label = "-".join(words)[-MOST_IN_A_LABEL:]
        counts[label] += 1
        found.append(label if counts[label] == 1 else f"{label}-{counts[label]}")
    return found


def notes(table: Table, with_digests: bool = True) -> str:
    found = [table.subject(with_digests)]
    if any(cell.tied for row in table.rows for cell in row.cells.values()):
        found.append("The lowest error is marked, and so is any that cannot be told from it.")
    if table.against:
        found.append("Differences in the mean have 95% intervals, paired by picture.")
    if any(len(row.records) > 1 and row.cells["mean"].spread is None for row in table.rows):
        found.append("A row without ± came out alike for every seed; shuffling lets the seed vary the order.")
    if any(row.paper and row.paper.comparable for row in table.rows):
        found.append(
            "Unmarked figures under 'paper' are comparable: data, model, sampler and protocol are the paper's."
        )
    if any(row.paper and not row.paper.comparable for row in table.rows):
        found.append(f"{NOT_COMPARABLE} The paper's mean, not comparable: data, model, sampler or protocol differ.")
    return printable(" ".join(found))


def _markdown_text(text: str) -> str:
    # An underscore inside a word is plain; ":", "@" and "www." would become links on GitHub.
    return re.sub(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def as_markdown(table: Table) -> str:
    lines = [[f"**{e.text}**" if e.best else _markdown_text(e.text) for e in line] for line in grid(table)]
    lines.insert(1, ["---"] * TEXT_COLUMNS + ["--:"] * (len(lines[0]) - TEXT_COLUMNS))
    body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"**{_markdown_text(printable(table.title))}**\n\n{body}\n\n{_markdown_text(notes(table))}"


def _latex_text(text: str) -> str:
    """Plain ASCII, so that pdflatex compiles it: letters that it has no command for become their code points."""

    def symbol(character: str) -> str:
        letter, *marks = list(unicodedata.normalize("NFD", character))
        if character in LATEX_SYMBOLS or character.isascii():
            return LATEX_SYMBOLS.get(character, character)
        if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in LATEX_ACCENTS:
            return f"\\{LATEX_ACCENTS[marks[0]]}{{{letter}}}"
        return f"(U+{ord(character):04X})"

    return "".join(map(symbol, unicodedata.normalize("NFC", text)))


def as_latex(table: Table, label: str) -> str:
    lines = grid(table, with_time=False)
    header, *rows = (
        " & ".join(rf"\textbf{{{_latex_text(e.text)}}}" if e.best else _latex_text(e.text) for e in line) + r" \\"
        for line in lines
    )
    alignment = "l" * TEXT_COLUMNS + "r" * (len(lines[0]) - TEXT_COLUMNS)
    tabular = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if len(alignment) > 8:
        tabular = [r"\resizebox{\linewidth}{!}{%", *tabular, "}"]
    caption = rf"\caption{{{_latex_text(f'{printable(table.title)}. {notes(table, with_digests=False)}')}}}"
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}",
            r"\begin{table}[htbp]",
            r"\centering",
            caption,
            rf"\label{{tab:{label}}}",
            *tabular,
            r"\end{table}",
        ]
    )


def as_csv(tables: list[Table]) -> str:
    """One header for all tables, and full precision."""
    lines: list[dict[str, Any]] = []
    for table in tables:
        for row in table.rows:
            stream, classifier = table.record["stream"], table.record["classifier"] or {}
            line: dict[str, Any] = {
                "method": row.method,
                "sampler": row.sampler,
                "table": table.title,
                "data": table.data,
            }
            line |= {"images": stream["count"], "classifier": classifier.get("name"), "seeds": len(row.records)}
            line |= {"seconds": row.seconds, "paper": row.paper and row.paper.mean}
            line |= {"paper_comparable": row.paper and row.paper.comparable}
            cells = row.cells | {name: row.measures[name] for name in table.measures}
            line |= {column: cell.mean for column, cell in cells.items()}
            line |= {f"{column} spread": cell.spread for column, cell in cells.items() if cell.spread is not None}
            if table.against and row.difference:
                line["against"] = table.against.method
                line |= {f"difference {key}": value for key, value in row.difference._asdict().items()}
            lines.append(line)

    def guarded(value: object) -> object:
        return spreadsheet_text(printable(value)) if isinstance(value, str) else value

    header, text = list(dict.fromkeys(key for line in lines for key in line)), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(guarded, header))
    writer.writerows([guarded(line.get(key)) for key in header] for line in lines)
    return text.getvalue().rstrip("\n")


def as_json(tables: list[Table]) -> dict[str, Any]:
    return {
        "tables": [
            {
                "kind": table.record["kind"],
                "title": table.title,
                "stream": table.record["stream"] | {"data": table.data},
                "classifier": table.record["classifier"],
                "against": table.against and table.against.method,
                "rows": [
                    {
                        "method": row.method,
                        "sampler": row.sampler,
                        "seeds": [record["seed"] for record in row.records],
                        "seconds": row.seconds,
                        "paper": row.paper and row.paper._asdict(),
                        "cells": {column: asdict(cell) for column, cell in row.cells.items()},
                        "measures": {name: asdict(row.measures[name]) for name in table.measures},
                        "difference": row.difference and row.difference._asdict(),
                    }
                    for row in table.rows
                ],
            }
            for table in tables
        ]
    }
