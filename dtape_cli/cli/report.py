"""dtape report"""

from pathlib import Path
from typing import Annotated

from typer import Option

from dtape_cli.cli.options import Force, Json, Workdir
from dtape_cli.cli.output import show, tables_as_text
from dtape_cli.errors import UserError


def report(
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    latex: Annotated[bool, Option("--latex", help="Print LaTeX (booktabs).")] = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write one page with tables, charts and pictures.")
    ] = None,
    json: Json = False,
    force: Force = False,
    workdir: Workdir = None,
) -> None:
    """Make tables and figures from the stored runs.

    \b
    dtape report --markdown
    dtape report --html report.html
    """
    from dtape_cli.analysis import formats
    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.experiment.records import read_records
    from dtape_cli.files import Output, write_atomically
    from dtape_cli.progress import log
    from dtape_cli.workspace import Workspace

    if markdown + latex + csv + json > 1:
        raise UserError("Only one format can go to stdout. Choose one of --markdown, --latex, --csv and --json.")
    page = html and Output.checked(html, force)
    runs = Workspace.at(workdir).runs
    if not (tables := build_tables(read_records(runs))):
        raise UserError(f"There are no runs in {runs}. Run `dtape adapt` or `dtape demo`, or check --workdir.")
    if page:
        from dtape_cli.analysis.page import as_html

        write_atomically(page.path, as_html(tables, runs).encode(errors="replace"), page.overwrite)
        log.info(f"Wrote {html}")
    if markdown or latex:
        print("\n\n".join(map(formats.as_markdown if markdown else formats.as_latex, tables)))
    elif csv:
        print(formats.as_csv(tables))
    elif json:
        show(True, formats.as_json(tables), "")
    elif not html:
        print(tables_as_text(tables))
