"""dtape report"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtape_cli.cli.options import Force, Json, Workdir
from dtape_cli.cli.output import show, tables_as_text
from dtape_cli.errors import UserError

if TYPE_CHECKING:
    from dtape_cli.analysis.tables import Table


@dataclass
class RowOptions:
    method: Annotated[list[str] | None, Option(metavar="NAME", help="Only this method. Repeatable.")] = None
    setting: Annotated[list[str] | None, Option(metavar="NAME", help="Only this setting. Repeatable.")] = None
    data: Annotated[list[str] | None, Option(metavar="TEXT", help="Only data with this in its name.")] = None
    model: Annotated[list[str] | None, Option(metavar="TEXT", help="Only classifiers with this in their name.")] = None
    against: Annotated[
        str | None, Option(metavar="ROW", help="Add each row's difference from this one, with a paired interval.")
    ] = None
    name: Annotated[list[str] | None, Option(metavar="ROW=NAME", help="Rename a row. Repeatable.")] = None


def _save_charts(tables: "list[Table]", folder: Path, force: bool) -> None:
    from dtape_cli.analysis.figures import chart
    from dtape_cli.analysis.formats import labels
    from dtape_cli.files import Output, write_atomically
    from dtape_cli.progress import log

    drawn = {folder / f"{label}.pdf": chart(table, "pdf") for table, label in zip(tables, labels(tables), strict=True)}
    files = [(Output.checked(path, force), content) for path, content in drawn.items() if content]
    if not files:
        raise UserError("No table has a chart, since that takes labels and two batches. Leave out --charts.")
    for output, content in files:
        write_atomically(output.path, content, output.overwrite)
        log.info(f"Wrote {output.path}")


def _chosen_tables(runs: Path, options: RowOptions) -> "list[Table]":
    from dtape_cli.analysis.choosing import Filter, compare_against, rename
    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.experiment.records import read_records

    wanted = Filter(*(entries or () for entries in (options.method, options.setting, options.data, options.model)))
    records = read_records(runs)
    tables = build_tables(filter(wanted.admits, records))
    if records and not tables and wanted != Filter():
        raise UserError(f"None of the {len(records)} runs fits. `dtape report` alone shows what there is.")
    if not tables:
        raise UserError(f"There are no runs in {runs}. Run `dtape adapt` or `dtape demo`, or check --workdir.")
    pairs = [pair.rpartition("=") for pair in options.name or ()]
    if not all(old and new for old, _, new in pairs):
        raise UserError("Write --name ROW=NAME, as in --name tent=TENT.")
    if options.against:
        compare_against(tables, options.against)
    rename(tables, {old: new for old, _, new in pairs})
    return tables


def report(
    rows: RowOptions,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    latex: Annotated[bool, Option("--latex", help="Print LaTeX (booktabs).")] = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write one page with tables, charts and pictures.")
    ] = None,
    charts: Annotated[Path | None, Option(metavar="DIR", help="Write each table's chart as a PDF.")] = None,
    json: Json = False,
    force: Force = False,
    workdir: Workdir = None,
) -> None:
    """Make tables and figures from the stored runs.

    \b
    dtape report --markdown
    dtape report --html report.html
    dtape report --setting sudden --against bn --name tent=TENT --latex
    """
    from dtape_cli.analysis import formats
    from dtape_cli.files import Output, write_atomically
    from dtape_cli.progress import log
    from dtape_cli.workspace import Workspace

    if markdown + latex + csv + json > 1:
        raise UserError("Only one format can go to stdout. Choose one of --markdown, --latex, --csv and --json.")
    page = html and Output.checked(html, force)
    runs = Workspace.at(workdir).runs
    tables = _chosen_tables(runs, rows)
    if charts:
        _save_charts(tables, charts, force)
    if page:
        from dtape_cli.analysis.page import as_html

        write_atomically(page.path, as_html(tables, runs).encode(errors="replace"), page.overwrite)
        log.info(f"Wrote {html}")
    if markdown:
        print("\n\n".join(map(formats.as_markdown, tables)))
    elif latex:
        print("\n\n".join(map(formats.as_latex, tables, formats.labels(tables))))
    elif csv:
        print(formats.as_csv(tables))
    elif json:
        show(True, formats.as_json(tables), "")
    elif not (html or charts):
        print(tables_as_text(tables))
