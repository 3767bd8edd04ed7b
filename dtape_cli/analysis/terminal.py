"""Tables for a terminal. Where the corruptions would not fit across it, they go down."""

from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from dtape_cli.analysis.formats import TEXT_COLUMNS, Entry, grid, notes
from dtape_cli.analysis.tables import Table
from dtape_cli.text import printable

Column = list[Entry]  # its heading first

GAP = 2
WIDEST_HEADING = 56


def _width(column: Column) -> int:
    return min(WIDEST_HEADING, max(cell_len(entry.text) for entry in column)) + GAP + 1


def _says_something(column: Column) -> bool:
    heading, *entries = (entry.text for entry in column)
    return bool(set(entries) - {"-", "none", *(["1"] if heading == "seeds" else [])})


def _panels(columns: list[Column], width: int) -> Iterator[list[Column]]:
    """Each repeats the first column."""
    panel = columns[:1]
    for column in columns[1:]:
        if len(panel) > 1 and sum(map(_width, [*panel, column])) > width:
            yield panel
            panel = columns[:1]
        panel.append(column)
    yield panel


def _rendered(columns: list[Column], text_columns: int, has_bold: bool) -> RichTable:
    def cell(entry: Entry, is_figure: bool) -> Text:
        if has_bold or not is_figure:
            return Text(entry.text, "bold" if entry.best else "")
        return Text(entry.text + ("*" if entry.best else " "))

    table = RichTable(box=box.SIMPLE_HEAD if has_bold else None, show_edge=False, pad_edge=False, header_style="")
    table.collapse_padding = has_bold
    for number, column in enumerate(columns):
        is_figure = number >= text_columns
        table.add_column(cell(column[0], is_figure), justify="right" if is_figure else "left", overflow="fold")
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*(cell(entry, number >= text_columns) for number, entry in enumerate(row)))
    return table


def as_terminal(table: Table, width: int, has_bold: bool, with_digests: bool) -> Iterator[RenderableType]:
    """Without bold, the best value has a star."""
    names, samplers, *others = map(list, zip(*grid(table), strict=True))
    figures = list(filter(_says_something, others))
    texts = [names, samplers] if _says_something(samplers) else [names]
    yield Text(printable(table.title), "bold")
    yield Text(notes(table, with_digests) + "\n")
    if sum(map(_width, texts + figures)) <= width or len(figures) < TEXT_COLUMNS:
        yield _rendered(texts + figures, len(texts), has_bold)
        return

    pairs = list(zip(names[1:], samplers[1:], strict=True))
    headings = [name.text for name, _ in pairs]
    told_apart = [f"{n.text} / {s.text}" if headings.count(n.text) > 1 else n.text for n, s in pairs]
    turned = list(map(list, zip([Entry(""), *map(Entry, told_apart)], *figures, strict=True)))
    for number, panel in enumerate(_panels(turned, width)):
        if number:
            yield Text()
        yield _rendered(panel, 1, has_bold)
    used = [f"{name.text}: {sampler.text}" for name, sampler in pairs if sampler.text != "none"]
    if used:
        yield Text(f"\nSamplers. {'; '.join(dict.fromkeys(used))}.")
