"""Charts and pictures."""

import io
import warnings
import zlib
from collections import Counter
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dtape_cli.analysis.formats import short_name
from dtape_cli.analysis.tables import Row, Table
from dtape_cli.datasets.pixels import Pixels
from dtape_cli.method_names import METHODS
from dtape_cli.progress import log
from dtape_cli.text import printable

MOST_POINTS = 150
STYLE: Any = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}
LINE_STYLES = ("-", "--", ":", "-.")  # for rows of the same method
FEWEST_BATCHES = 2  # for a chart
COLOURS = dict(zip(METHODS, (
    "#000000", "#7f7f7f", "#8c564b", "#1f77b4", "#17becf", "#aec7e8", "#393b79", "#2ca02c",
    "#bcbd22", "#9467bd", "#98df8a", "#c5b0d5", "#ffbb78", "#ff7f0e", "#e377c2", "#d62728",
), strict=True))  # fmt: skip


def colour_of(method: str) -> Any:
    """The same in every chart. A user's own method gets a dark one from its name."""
    hue = zlib.crc32(method.encode(errors="replace")) / 2**32
    return COLOURS.get(method) or mpl.colors.to_hex(tuple(mpl.colors.hsv_to_rgb((hue, 0.9, 0.55))))


def _axes() -> Axes:
    return Figure(figsize=(10, 3.4), layout="constrained").subplots()


def _saved(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # SVG text is drawn by the browser, with its own fonts
        figure.savefig(content, format=kind, bbox_inches="tight")
    return content.getvalue()


def _with_legend(axes: Axes, handles: list[Any], rows: list[Row], kind: str) -> bytes:
    # The space keeps matplotlib from hiding a name that starts with an underscore.
    labels = [printable(f" {row.method}" + ("" if row.sampler == "none" else f" / {row.sampler}"))[:70] for row in rows]
    axes.legend(handles, labels, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.28), ncols=3)
    axes.figure.set_size_inches(10, 3.4 + 0.2 * (len(rows) // 3))  # type: ignore[union-attr]
    return _saved(axes.figure, kind)  # type: ignore[arg-type]


@mpl.rc_context(STYLE)
def _stream_chart(table: Table, kind: str) -> bytes:
    """Error along the stream, averaged over seeds, and over neighbouring batches where there are many."""
    axes, handles, stream = _axes(), [], table.record["stream"]
    counts = np.array(table.record["batches"]["count"])
    starts = np.arange(0, len(counts), -(-len(counts) // MOST_POINTS))
    sizes = np.add.reduceat(counts, starts)
    drawn: Counter[str] = Counter()
    for row in table.rows:
        method = row.records[0]["method"]["name"]
        errors = np.mean([record["batches"]["error"] for record in row.records], axis=0)
        style = {
            "linewidth": 1.2,
            "color": colour_of(method),
            "linestyle": LINE_STYLES[drawn[method] % len(LINE_STYLES)],
            "marker": "." if len(starts) < 30 else "",
        }
        drawn[method] += 1
        handles += axes.plot(sizes.cumsum() - sizes / 2, np.add.reduceat(errors * counts, starts) / sizes, **style)
    names = list(dict.fromkeys(name for name, _ in stream["shifts"] if name))
    if names and stream["order"] == "standard" and stream["setting"] != "mixed" and stream["rounds"] == 1:
        edges = np.linspace(0, counts.sum(), len(names) + 1)
        axes.set_xticks((edges[1:] + edges[:-1]) / 2, [printable(short_name(name)) for name in names], rotation=30)
        axes.set_xticks(edges, minor=True)
        axes.grid(axis="x", which="minor", alpha=0.3)
    else:
        axes.set_xlabel("images seen")
    axes.set(ylabel="error (%)", xlim=(0, counts.sum()), ylim=(0, None))
    return _with_legend(axes, list(handles), table.rows, kind)


@mpl.rc_context(STYLE)
def _distance_chart(table: Table, kind: str) -> bytes:
    """The paper's Figure 2."""
    axes, width, places = _axes(), 0.8 / len(table.rows), np.arange(len(table.columns))
    bars = [
        axes.bar(places - 0.4 + (number + 0.5) * width, [cell.mean or 0 for cell in row.cells.values()], width)
        for number, row in enumerate(table.rows)
    ]
    axes.set_xticks(places, [printable(short_name(name)) for name in table.columns], rotation=30)
    axes.set(ylabel="A-distance", ylim=(0, 2))
    return _with_legend(axes, list(bars), table.rows, kind)


def chart(table: Table, kind: str) -> bytes | None:
    """As svg or pdf. None where there is no more than a dot to draw."""
    try:
        if table.is_distance:
            return _distance_chart(table, kind)
        if table.has_figures and len(table.record["batches"]["count"]) >= FEWEST_BATCHES:
            return _stream_chart(table, kind)
    except (KeyError, TypeError, ValueError) as error:
        log.warning(f"Left out the chart of '{table.title}': one of its records is broken ({error!r}).")
    return None


@mpl.rc_context(STYLE)
def views_picture(views: dict[str, Pixels], headings: list[str], answers: dict[str, list[tuple[str, bool]]]) -> bytes:
    """A column for each picture: its views, and under them each model's answer and whether that is right."""
    figure = Figure(figsize=(0.95 * len(headings) + 1, 0.95 * len(views) + 1), dpi=130)
    axes, side = figure.subplots(), next(iter(views.values())).shape[1]
    axes.imshow(np.vstack([np.hstack(list(images)) for images in views.values()]), interpolation="nearest")
    centres = (np.arange(len(headings)) + 0.5) * side
    axes.set_xticks(centres, headings)
    axes.set_yticks((np.arange(len(views)) + 0.5) * side, list(views))
    axes.set(frame_on=False)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    for line, (model, guesses) in enumerate(answers.items()):
        height = side * (len(views) + 0.22 + 0.24 * line)
        axes.text(-0.08 * side, height, model, ha="right")
        for centre, (name, is_right) in zip(centres, guesses, strict=True):
            mark, colour = ("✓", "#1e7a46") if is_right else ("✗", "#b03024")
            axes.text(centre, height, f"{mark} {name}", ha="center", color=colour, size=8)
    return _saved(figure, "png")
