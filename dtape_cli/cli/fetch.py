"""dtape fetch"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dtape_cli.cli.options import Common
from dtape_cli.cli.output import show
from dtape_cli.errors import UserError, require_choice

BENCHMARK, CLEAN, MODEL = ITEMS = ("cifar-10-c", "cifar-10", "wrn-28-10")


def fetch(
    common: Common,
    items: Annotated[list[str] | None, Argument(help="cifar-10-c, cifar-10 or wrn-28-10. Default: all.")] = None,
    file: Annotated[Path | None, Option(metavar="PATH", help="One item's file, downloaded by hand.")] = None,
    mirror: Annotated[str | None, Option(metavar="URL", help="A web folder that has the same files.")] = None,
) -> None:
    """Download the official benchmark, and make it this workspace's default.

    \b
    dtape fetch
    dtape fetch wrn-28-10 --file ~/Downloads/natural.pt.tar
    """
    from dtape_cli.cli.job import Job
    from dtape_cli.datasets.fetching import ARCHIVES, fetch_archive
    from dtape_cli.datasets.opening import open_source

    wanted = [item.lower() for item in items or ITEMS]
    for item in wanted:
        require_choice("item", item, ITEMS)
    if file and len(wanted) != 1:
        raise UserError(f"--file needs to know what the file is. Name one of {', '.join(ITEMS)}.")
    if file and not file.is_file():
        raise UserError(f"{file} does not exist. Check the path.")
    job, found = Job(common), {}
    workspace = job.workspace

    def archive(item: str) -> Path:
        found[item] = fetch_archive(ARCHIVES[item], workspace.root, mirror, file if item in wanted else None)
        return found[item]

    if BENCHMARK in wanted:
        open_source(folder := archive(BENCHMARK))
        workspace.set_default("data", folder.name)
    if CLEAN in wanted or MODEL in wanted:  # the model is checked on the clean test set
        test_set = open_source(archive(CLEAN))
        if BENCHMARK in wanted:
            workspace.set_default("clean", found[CLEAN].name)
    if MODEL in wanted:
        from dtape_cli.classifiers.fetching import fetch_standard
        from dtape_cli.classifiers.loading import STANDARD

        found[MODEL] = fetch_standard(workspace.models, test_set, job.device, mirror, file)
        workspace.set_default("model", STANDARD)
    paths = {item: str(path) for item, path in found.items()}
    show(common.json, paths, "\n".join(f"{item}: {path}" for item, path in paths.items()))
