"""The report as one self-contained HTML page."""

import base64
import io
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2
from PIL import Image

from dtape_cli.analysis.figures import distance_chart, stream_chart
from dtape_cli.analysis.formats import TEXT_COLUMNS, grid, notes, short_name
from dtape_cli.analysis.tables import Table
from dtape_cli.experiment.gallery import read_gallery
from dtape_cli.progress import log
from dtape_cli.text import printable


def _data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _png(pixels: Any) -> str:
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return _data_url("png", content.getvalue())


def _chart(table: Table) -> str | None:
    if table.rows[0].cells["mean"].mean is None:
        return None
    try:
        return _data_url("svg+xml", (distance_chart if table.is_distance else stream_chart)(table))
    except (KeyError, TypeError, ValueError) as error:
        log.warning(f"Left out the chart of '{table.title}': one of its records is broken ({error!r}).")
        return None


def _galleries(tables: list[Table], runs: Path) -> list[dict[str, Any]]:
    """For each data set and sampler, the one with the most corruptions."""
    rows = sorted((row for table in tables for row in table.rows), key=lambda row: len(row.cells))
    widest = {
        (record["stream"]["data"], record["projection"]["label"].partition(" + ")[0]): record["gallery"]
        for row in rows
        if "gallery" in (record := row.records[0])
    }
    return [
        {
            "title": printable(f"{PureWindowsPath(data).name}, projected by {sampler}"),
            "captions": [short_name(str(caption)) for caption in gallery.pop("captions")],
            "rows": {row: [_png(image) for image in images] for row, images in gallery.items()},
        }
        for (data, sampler), name in widest.items()
        if (gallery := read_gallery(runs, name))
    ]


def as_html(tables: list[Table], runs: Path) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("dtape_cli.analysis", "."), autoescape=True)
    sections = [
        {
            "title": printable(t.title),
            "notes": notes(t),
            "grid": grid(t),
            "chart": _chart(t),
            "is_distance": t.is_distance,
        }
        for t in tables
    ]
    template = environment.get_template("page.html")
    return template.render(sections=sections, galleries=_galleries(tables, runs), text_columns=TEXT_COLUMNS)
