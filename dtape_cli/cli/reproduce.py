"""dtape reproduce"""

import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dtape_cli.cli.options import (
    BatchSize,
    Clean,
    Common,
    DataOptions,
    Gallery,
    ModelOptions,
    ProjectionOptions,
    Seeds,
    Shard,
)
from dtape_cli.cli.output import show, tables_as_text

if TYPE_CHECKING:
    from dtape_cli.cli.job import Job
    from dtape_cli.cli.sweep import Sweep
    from dtape_cli.experiment.run import Run

# The paper's methods, and roughly what a step of each costs, in forward passes of the classifier.
FORWARD_PASSES = {"source": 1, "dda": 2, "tent": 3, "adacontrast": 10, "cotta": 40, "dtape": 14}
ABLATIONS: list[dict[str, Any]] = [
    {"conditional": False, "averaging": False},
    {"conditional": False},
    {"averaging": False},
    {},
]
USUAL_PASSES = 6  # of any other method
DISTANCE_TABLE = "Table 4, A-distance"


def _rows(further: list[str]) -> dict[str, list[tuple[str, str, dict[str, Any]]]]:
    """The setting, method and options of each, by table."""
    names = dict.fromkeys([*FORWARD_PASSES, *further])
    return {
        "Table 1, sudden": [("sudden", name, {}) for name in names],
        "Table 2, gradual": [("gradual", name, {}) for name in names],
        "Table 3, ablation": [("sudden", "dtape", options) for options in ABLATIONS],
    }


def _seconds_a_forward_pass(job: "Job") -> float:
    """For one image."""
    import torch

    model, trial = job.classifier.model, torch.rand(32, 3, job.classifier.size, job.classifier.size, device=job.device)
    model(trial).cpu()
    started = time.perf_counter()
    model(trial).cpu()
    return (time.perf_counter() - started) / len(trial)


def _print_plan(job: "Job", tables: dict[str, list[int]], sweep: "Sweep") -> None:
    from dtape_cli.cache.planning import LONG_JOB_SECONDS
    from dtape_cli.cli.sweep import one_for_each_plan
    from dtape_cli.progress import describe_duration, log

    left = list(sweep.left.values())
    lacking: dict[Any, int] = {}
    for run in one_for_each_plan(left):
        for sampler, count in run.plan.missing().items():
            lacking[sampler] = max(count, lacking.get(sampler, 0))  # gradual's segments include sudden's
    projecting = left[0].plan.seconds(lacking) if left else 0
    passes = sum(
        FORWARD_PASSES.get(run.recipe.method.name, USUAL_PASSES) * len(run.stream.segments) * len(run.dataset)
        for run in left
    )
    seconds = projecting + passes * _seconds_a_forward_pass(job)
    log.info("Plan:")
    for title, numbers in tables.items():
        log.info(f"  {title}: {len(numbers)} runs, {sum(number in sweep.left for number in numbers)} to do")
    log.info(f"  {DISTANCE_TABLE}: on the classifier's features")
    log.info(f"  {sum(lacking.values()):,} projections and {len(left)} runs take roughly {describe_duration(seconds)}.")
    if seconds > LONG_JOB_SECONDS:
        log.warning("This takes hours or more. A GPU or --limit would be faster, and so is leaving out --faithful.")
        job.confirm_long_job()


def reproduce(
    images: DataOptions,
    classifier: ModelOptions,
    projection: ProjectionOptions,
    common: Common,
    method: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A further method for Tables 1 and 2, or FILE.py:CLASS. Repeatable."),
    ] = None,
    seeds: Seeds = 1,
    shard: Shard = "0/1",
    faithful: Annotated[
        bool, Option("--faithful", help="The `paper` and `dda` samplers for their rows: days of a GPU.")
    ] = False,
    clean: Clean = None,
    batch_size: BatchSize = None,
    gallery: Gallery = False,
) -> None:
    """Make the paper's four tables. Finished runs are skipped, so it can be stopped at any time.

    \b
    dtape reproduce --limit 100 --method roid --method mine.py:Distil
    dtape fetch && dtape reproduce --seeds 3 --faithful
    """
    from dtape_cli.analysis.adistance import Measurement
    from dtape_cli.analysis.formats import as_json
    from dtape_cli.analysis.paper import FAITHFUL_SAMPLERS
    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.cli.adistance import open_clean
    from dtape_cli.cli.job import Job
    from dtape_cli.cli.sweep import Sweep
    from dtape_cli.diffusion.settings import Fast, make_sampler
    from dtape_cli.errors import UserError
    from dtape_cli.progress import log

    job = Job(common, images, classifier, projection)
    job.shifts("gradual")
    worker = job.worker(shard)
    try:
        clean_source = open_clean(job, clean)
    except UserError as error:
        if clean:
            raise
        clean_source = None
        log.warning(f"Table 4 is left out. {error}")
    samplers = {name: make_sampler(sampler) if faithful else Fast() for name, sampler in FAITHFUL_SAMPLERS.items()}
    all_seeds = range(job.seed, job.seed + seeds)

    runs: list[Run] = []
    numbers: dict[str, int] = {}  # Tables 1 and 3 share a row

    def number_of(setting: str, name: str, options: dict[str, Any], seed: int) -> int:
        number = numbers.setdefault(repr((setting, name, options, seed)), len(runs))
        if number == len(runs):
            choice = job.method(name, options)
            own = [samplers[name]] if name in samplers else list(choice.kind.projections_at(job.classifier.size))
            runs.append(job.run(choice, own, setting, batch_size, seed=seed, varies_order=seeds > 1, gallery=gallery))
        return number

    rows = _rows(method or [])
    tables = {title: [number_of(*row, seed) for row in some for seed in all_seeds] for title, some in rows.items()}
    job.announce(list(dict.fromkeys(samplers.values())), job.classifier.size, job.classifier, device=job.device)
    distances = []  # checked now, and not after hours of runs
    if clean_source and worker.part.number == 0:
        dataset, keeps_gallery = job.classified_dataset, job.keeps_gallery(gallery)
        subject = (dataset, job.shifts(), clean_source, samplers["dtape"], job.projections(dataset.size))
        distances = [Measurement(*subject, job.classifier, seed, keeps_gallery) for seed in all_seeds]
    sweep = Sweep(runs, worker)
    _print_plan(job, tables, sweep)
    records, counts = sweep.finish()
    if worker.rank.number:
        return

    finished = {title: [records[number] for number in some if number in records] for title, some in tables.items()}
    for distance in distances:
        record = distance.stored_record(job.workspace.runs) or distance.execute(job.workspace.runs)
        finished.setdefault(DISTANCE_TABLE, []).append(record)
    built = []
    for title, some in finished.items():
        for table in build_tables(some):
            table.title = f"{title.partition(',')[0]}. {table.title}"
            built.append(table)
    show(common.json, as_json(built) | counts, tables_as_text(built))
