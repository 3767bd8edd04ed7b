"""dtape reproduce"""

import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dtape_cli.cli.options import BatchSize, Clean, Common, DataOptions, Gallery, ModelOptions, ProjectionOptions
from dtape_cli.cli.output import show, tables_as_text

if TYPE_CHECKING:
    from dtape_cli.cli.job import Job
    from dtape_cli.experiment.run import Run

# The paper's methods, and roughly what a step of each costs, in forward passes of the classifier.
FORWARD_PASSES = {"source": 1, "dda": 2, "tent": 3, "adacontrast": 10, "cotta": 40, "dtape": 14}
ABLATIONS: list[dict[str, Any]] = [
    {"conditional": False, "averaging": False},
    {"conditional": False},
    {"averaging": False},
    {},
]
TABLES: dict[str, list[tuple[str, str, dict[str, Any]]]] = {
    "Table 1, sudden": [("sudden", name, {}) for name in FORWARD_PASSES],
    "Table 2, gradual": [("gradual", name, {}) for name in FORWARD_PASSES],
    "Table 3, ablation": [("sudden", "dtape", options) for options in ABLATIONS],
}
DISTANCE_TABLE = "Table 4, A-distance"


def _seconds_a_forward_pass(job: "Job") -> float:
    """For one image."""
    import torch

    model, trial = job.classifier.model, torch.rand(32, 3, job.classifier.size, job.classifier.size, device=job.device)
    model(trial).cpu()
    started = time.perf_counter()
    model(trial).cpu()
    return (time.perf_counter() - started) / len(trial)


def _print_plan(job: "Job", tables: "dict[str, list[Run]]", left: "list[Run]") -> None:
    from dtape_cli.cache.planning import LONG_JOB_SECONDS
    from dtape_cli.progress import describe_duration, log

    lacking: dict[Any, int] = {}
    for run in {(run.stream.setting, *run.recipe.samplers): run for run in left}.values():
        for sampler, count in run.plan.missing().items():
            lacking[sampler] = max(count, lacking.get(sampler, 0))  # gradual's segments include sudden's
    projecting = left[0].plan.seconds(lacking) if left else 0
    passes = sum(FORWARD_PASSES[run.recipe.method.name] * len(run.stream.segments) * len(run.dataset) for run in left)
    seconds = projecting + passes * _seconds_a_forward_pass(job)
    log.info("Plan:")
    for title, runs in tables.items():
        log.info(
            f"  {title}: {len(runs)} runs, {sum(all(run is not other for other in left) for run in runs)} finished"
        )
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
    seeds: Annotated[int, Option(min=1, max=1000, metavar="N", help="Repeat with N seeds, from --seed up.")] = 1,
    faithful: Annotated[
        bool, Option("--faithful", help="The `paper` and `dda` samplers for their rows: GPU-hours.")
    ] = False,
    clean: Clean = None,
    batch_size: BatchSize = None,
    gallery: Gallery = False,
) -> None:
    """Make the paper's four tables. Finished runs are skipped, so it can be stopped at any time.

    \b
    dtape reproduce --limit 100
    dtape fetch && dtape reproduce --seeds 3 --faithful
    """
    from dtape_cli.analysis.adistance import Measurement
    from dtape_cli.analysis.formats import as_json
    from dtape_cli.analysis.paper import FAITHFUL_SAMPLERS
    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.cli.adistance import open_clean
    from dtape_cli.cli.job import Job
    from dtape_cli.diffusion.settings import Fast, make_sampler
    from dtape_cli.errors import UserError
    from dtape_cli.progress import log

    job = Job(common, images, classifier, projection)
    job.shifts("gradual")
    try:
        clean_source = open_clean(job, clean)
    except UserError as error:
        if clean:
            raise
        clean_source = None
        log.warning(f"Table 4 is left out. {error}")
    samplers = {name: make_sampler(sampler) if faithful else Fast() for name, sampler in FAITHFUL_SAMPLERS.items()}
    all_seeds = range(job.seed, job.seed + seeds)

    runs: dict[str, Run] = {}  # Tables 1 and 3 share a row

    def run_for(setting: str, name: str, options: dict[str, Any], seed: int) -> "Run":
        run = job.run(
            job.method(name, options),
            [samplers[name]] if name in samplers else [],
            setting,
            batch_size,
            seed=seed,
            gallery=gallery,
        )
        return runs.setdefault(repr((setting, name, options, seed)), run)

    tables = {title: [run_for(*row, seed) for seed in all_seeds for row in rows] for title, rows in TABLES.items()}
    job.announce(list(dict.fromkeys(samplers.values())), job.classifier.size, job.classifier, device=job.device)
    records = {id(run): record for run in runs.values() if (record := run.stored_record())}
    left = [run for run in runs.values() if id(run) not in records]
    _print_plan(job, tables, left)
    for number, run in enumerate(left, 1):
        label = run.recipe.describe_method()["label"]
        log.info(f"Run {number} of {len(left)}: {label}, {run.stream.setting}, seed {run.stream.seed}")
        records[id(run)] = run.execute()

    finished = {title: [records[id(run)] for run in some] for title, some in tables.items()}
    for seed in all_seeds if clean_source else ():
        assert clean_source is not None
        subject = (job.classified_dataset, job.shifts(), clean_source)
        distance = Measurement(
            *subject,
            samplers["dtape"],
            job.projections(job.classifier.size),
            job.classifier,
            seed,
            job.keeps_gallery(gallery),
        )
        record = distance.stored_record(job.workspace.runs) or distance.execute(job.workspace.runs)
        finished.setdefault(DISTANCE_TABLE, []).append(record)
    built = []
    for title, some in finished.items():
        for table in build_tables(some):
            table.title = f"{title.partition(',')[0]}. {table.title}"
            built.append(table)
    show(common.json, as_json(built) | {"ran": len(left), "skipped": len(runs) - len(left)}, tables_as_text(built))
