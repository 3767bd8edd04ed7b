"""The user's say in a report: which runs it has, what its rows are called, and which one they are set against."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from dtape_cli.analysis.tables import Row, Table
from dtape_cli.errors import UserError, require_choice
from dtape_cli.experiment.records import Record


def _holds_any(text: object, parts: Sequence[str]) -> bool:
    """A part may be a whole path, as it was given for the run."""
    return not parts or any(
        PureWindowsPath(part).name.lower() in PureWindowsPath(str(text)).name.lower() for part in parts
    )


@dataclass
class Filter:
    """A run must fit one entry of each list that has any."""

    methods: Sequence[str] = ()
    settings: Sequence[str] = ()
    data: Sequence[str] = ()
    models: Sequence[str] = ()

    def admits(self, record: Record) -> bool:
        method, stream = record["method"], record["stream"]
        return (
            (not self.methods or method["name"] in self.methods or method.get("label") in self.methods)
            and (not self.settings or stream["setting"] in self.settings)
            and _holds_any(stream.get("data"), self.data)
            and _holds_any((record["classifier"] or {}).get("name", ""), self.models)
        )


def _names(row: Row) -> tuple[str, str]:
    return row.method, f"{row.method} / {row.sampler}"


def _require_row(tables: list[Table], name: str) -> None:
    require_choice("row", name, dict.fromkeys(one for table in tables for row in table.rows for one in _names(row)))


def compare_against(tables: list[Table], name: str) -> None:
    """In each table that has this row."""
    _require_row(tables, name)
    for table in tables:
        found = [row for row in table.rows if name in _names(row)]
        if len(found) > 1:
            raise UserError(f"Several rows are called '{name}'. Add the sampler, as in '{_names(found[0])[1]}'.")
        for against in found:
            table.against = against
            for row in table.rows:
                row.difference = None if row is against else row.compared_with(against)


def rename(tables: list[Table], new_names: Mapping[str, str]) -> None:
    for name in new_names:
        _require_row(tables, name)
    for row in (row for table in tables for row in table.rows):
        plain, with_sampler = _names(row)
        row.method = new_names.get(with_sampler, new_names.get(plain, plain))
