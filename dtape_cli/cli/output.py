"""Results on stdout, and questions on the terminal."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from dtape_cli.analysis.tables import Table

PIPED_WIDTH = 80


def _is_styled() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _console() -> "Console":
    """It reads no markup, since much of what it shows are users' names."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else PIPED_WIDTH
    colours = "standard" if _is_styled() else None
    return Console(width=width, color_system=colours, markup=False, highlight=False, emoji=False)  # type: ignore[arg-type]


def rendered(parts: "Iterable[RenderableType]") -> str:
    console = _console()
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def show(as_json: bool, document: object, text: str) -> None:
    print(json.dumps(document, indent=1) if as_json else text)


def tables_as_text(tables: "list[Table]") -> str:
    """Digests appear only where two tables would look alike without them."""
    from dtape_cli.analysis.terminal import as_terminal

    headings = [(table.title, table.subject(with_digests=False)) for table in tables]
    counts, width = Counter(headings), _console().width
    pairs = zip(tables, headings, strict=True)
    return "\n\n".join(rendered(as_terminal(table, width, _is_styled(), counts[key] > 1)) for table, key in pairs)


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def ask(question: str) -> None:
    """Ends the command unless the answer is yes."""
    typer.confirm(question, abort=True, err=True)
