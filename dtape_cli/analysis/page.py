"""The report as one self-contained HTML page."""

import base64
import io
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2
from PIL import Image

from dtape_cli.analysis.figures import chart
from dtape_cli.analysis.formats import TEXT_COLUMNS, grid, notes, short_name
from dtape_cli.analysis.tables import Table
from dtape_cli.analysis.wording import verdict_sentences
from dtape_cli.experiment.gallery import Gallery, read_gallery
from dtape_cli.experiment.records import Record, row_key
from dtape_cli.progress import log
from dtape_cli.text import printable


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _png(pixels: Any) -> str:
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return _data_url("png", content.getvalue())


def _chart(table: Table) -> str | None:
    drawn = chart(table, "svg")
    return _data_url("svg+xml", drawn) if drawn else None


def _shown(title: str, gallery: Gallery, caption: Callable[[str], str] = printable) -> dict[str, Any]:
    captions = [caption(str(text)) for text in gallery.pop("captions")]
    rows = {row: [_png(image) for image in images] for row, images in gallery.items()}
    return {"title": printable(title), "captions": captions, "rows": rows}


def _galleries(tables: list[Table], runs: Path) -> list[dict[str, Any]]:
    """For each data set and sampler, the one with the most corruptions."""
    rows = sorted((row for table in tables for row in table.rows), key=lambda row: len(row.cells))
    widest = {
        (record["stream"]["data"], record["projection"]["label"].partition(" + ")[0]): record["gallery"]
        for row in rows
        if "gallery" in (record := row.records[0])
    }
    return [
        _shown(f"{PureWindowsPath(data).name}, projected by {sampler}", gallery, short_name)
        for (data, sampler), name in widest.items()
        if (gallery := read_gallery(runs, name))
    ]


def _verdict(record: Record, table: Table, runs: Path) -> dict[str, Any]:
    *sentences, headline = verdict_sentences(record["result"])
    examples = {kind: read_gallery(runs, name) for kind, name in record.get("examples", {}).items()}
    return {
        "says": record["result"]["verdict"]["says"],
        "headline": headline,
        "subject": printable(f"{table.subject(with_digests=False)} Method: {record['method']['label']}."),
        "text": printable(" ".join(sentences)),
        "galleries": [_shown(kind, gallery) for kind, gallery in examples.items() if gallery],
    }


def _verdicts(tables: list[Table], runs: Path) -> list[dict[str, Any]]:
    """The newest first. A run without labels gives way to one with them, on the same pictures."""
    judged = [(row.records[0], table) for table in tables for row in table.rows]
    judged = [
        (record, table) for record, table in judged if "verdict" in record["result"] and record["result"]["health"]
    ]
    found: dict[object, dict[str, Any]] = {}
    for record, table in sorted(judged, key=lambda pair: str(pair[0].get("created")), reverse=True):
        key = (record["stream"]["data"], record["stream"]["count"], record["classifier"]["digest"], row_key(record))
        if key not in found or found[key]["says"] == "unknown" != record["result"]["verdict"]["says"]:
            try:
                found[key] = _verdict(record, table, runs)
            except (KeyError, TypeError, ValueError) as error:
                log.warning(f"Left out the verdict of the broken record {record.get('path')} ({error!r}).")
    return list(found.values())


def as_html(tables: list[Table], runs: Path) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("dtape_cli.analysis", "."), autoescape=True)
    sections = [
        {
            "title": printable(table.title),
            "notes": notes(table),
            "grid": grid(table),
            "chart": _chart(table),
            "is_distance": table.is_distance,
        }
        for table in tables
        if table.has_figures
    ]
    parts = {"verdicts": _verdicts(tables, runs), "sections": sections, "galleries": _galleries(tables, runs)}
    return environment.get_template("page.html").render(**parts, text_columns=TEXT_COLUMNS)
