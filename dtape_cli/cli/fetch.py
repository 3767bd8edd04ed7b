"""dtape fetch"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dtape_cli.cli.options import Common
from dtape_cli.cli.output import show
from dtape_cli.errors import UserError, require_choice

BENCHMARK, CLEAN, MODEL = PAPERS_ITEMS = ("cifar-10-c", "cifar-10", "wrn-28-10")
CIFAR_100_C, IMAGENET_C, IMAGENET_LIST = "cifar-100-c", "imagenet-c", "imagenet-5000"
ITEMS = (*PAPERS_ITEMS, CIFAR_100_C, IMAGENET_C, IMAGENET_LIST)


def fetch(
    common: Common,
    items: Annotated[list[str] | None, Argument(help=f"{', '.join(ITEMS)}. Default: the first three.")] = None,
    corruption: Annotated[list[str] | None, Option(metavar="NAME", help="Of imagenet-c. Default: all 15.")] = None,
    severity: Annotated[list[int] | None, Option(metavar="N", help="Of imagenet-c. Default: 5.")] = None,
    file: Annotated[Path | None, Option(metavar="PATH", help="One item's file, downloaded by hand.")] = None,
    mirror: Annotated[str | None, Option(metavar="URL", help="A web folder that has the same files.")] = None,
) -> None:
    """Download the official benchmarks. The paper's becomes this workspace's default.

    \b
    dtape fetch
    dtape fetch wrn-28-10 --file ~/Downloads/natural.pt.tar
    dtape fetch imagenet-c imagenet-5000 --corruption fog --severity 3 --severity 5
    """
    from dtape_cli.cli.job import Job
    from dtape_cli.datasets.base import Shift
    from dtape_cli.datasets.fetching import ARCHIVES, fetch_archive
    from dtape_cli.datasets.imagenet_c import fetch_imagenet_c, fetch_robustbench_list
    from dtape_cli.datasets.names import CORRUPTIONS
    from dtape_cli.datasets.opening import open_source
    from dtape_cli.experiment.streams import check_shifts

    wanted = [item.lower() for item in items or PAPERS_ITEMS]
    for item in wanted:
        require_choice("item", item, ITEMS)
    if file and len(wanted) != 1:
        raise UserError(f"--file needs to know what the file is. Name one of {', '.join(ITEMS)}.")
    if file and not file.is_file():
        raise UserError(f"{file} does not exist. Check the path.")
    if (corruption or severity) and IMAGENET_C not in wanted:
        raise UserError(f"--corruption and --severity choose parts of {IMAGENET_C}. Name it, or leave them out.")
    check_shifts(corruption or (), severity or ())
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
    if CIFAR_100_C in wanted:
        open_source(archive(CIFAR_100_C))
    if IMAGENET_LIST in wanted:
        found[IMAGENET_LIST] = fetch_robustbench_list(workspace.root, mirror, file)
    if IMAGENET_C in wanted:
        shifts = {Shift(name, level) for name in corruption or CORRUPTIONS for level in severity or [5]}
        found[IMAGENET_C] = fetch_imagenet_c(workspace.root, sorted(shifts), mirror, file)
    paths = {item: str(path) for item, path in found.items()}
    show(common.json, paths, "\n".join(f"{item}: {path}" for item, path in paths.items()))
