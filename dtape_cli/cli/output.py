"""Results on stdout, and questions on the terminal."""

import json
import shutil
import sys
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from dtape_cli.analysis.tables import Table


def show(as_json: bool, document: object, text: str) -> None:
    print(json.dumps(document, indent=1) if as_json else text)


def tables_as_text(tables: "list[Table]") -> str:
    from dtape_cli.analysis.formats import as_terminal

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 10**6
    return "\n\n".join(as_terminal(table, width) for table in tables)


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def ask(question: str) -> None:
    """Ends the command unless the answer is yes."""
    typer.confirm(question, abort=True, err=True)
