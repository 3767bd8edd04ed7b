"""dtape adapt"""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dtape_cli.cli.findings import findings
from dtape_cli.cli.options import (
    BatchSize,
    Common,
    DataOptions,
    Gallery,
    MethodOptions,
    ModelOptions,
    NoProject,
    ProjectionOptions,
    SamplerOptions,
    Seeds,
    Setting,
    Shard,
)
from dtape_cli.cli.output import show, tables_as_text
from dtape_cli.cli.results import ResultOptions, checked_outputs
from dtape_cli.errors import UserError
from dtape_cli.text import printable

if TYPE_CHECKING:
    from dtape_cli.cli.job import Job
    from dtape_cli.cli.sharding import Worker
    from dtape_cli.diffusion.settings import Sampler
    from dtape_cli.experiment.run import Run
    from dtape_cli.methods.registry import MethodChoice


def _stop_if_cached_otherwise(run: "Run", folder: Path) -> None:
    """Someone who paid for another sampler's projections has probably just forgotten to name it."""
    from dtape_cli.cache.upkeep import cached_samplers
    from dtape_cli.diffusion.settings import PLUS_VIEWS, Fast

    own = run.recipe.samplers
    defaults = {Fast(), *PLUS_VIEWS, *own}
    others = [sampler for sampler in cached_samplers(folder) if sampler.passes and sampler not in defaults]
    others = [sampler for sampler in others if len(run.recipe.projections.store(sampler).index)]
    if not others:
        return
    missing = replace(run.plan, samplers=[*own, *others]).missing()
    held = [sampler for sampler in others if not missing[sampler]]
    if held and all(missing[sampler] for sampler in own):
        flags = " ".join(f"--{key} {value}" for key, value in held[0].arguments.items())
        raise UserError(
            f"This stream is cached under the sampler {held[0].label}, and not under the default. Add `{flags}` to "
            "use that, or run `dtape project` with this data, setting and method first."
        )


def _samplers(job: "Job", methods: "list[MethodChoice]", shown_by: str | None) -> "list[list[Sampler]]":
    """Of each method. Those that project nothing ignore the sampler's options, if another has a use for them."""
    declared = [method.kind.projections_at(job.classifier.size) for method in methods]
    if any(declared):
        return [job.samplers(own) if own else [] for own in declared]
    if shown_by:
        name = methods[0].name
        raise UserError(f"The method {name} uses no projections, so it has none to show. Leave out {shown_by}.")
    return [job.samplers(()) for _ in methods]


def _add_clean_images(job: "Job", runs: "list[Run]", path: Path) -> None:
    from dtape_cli.cli.clean import load_clean

    takers = [run for run in runs if run.recipe.method.takes("clean")]
    if not takers:
        raise UserError("--clean is for a method that uses source images, such as eata or rmt. Leave it out.")
    clean = load_clean(job, path, runs[0].stream.batch_size)
    for run in takers:
        run.recipe.clean = clean


def _document(job: "Job", record: dict[str, Any]) -> dict[str, Any]:
    about = {
        "label": record["method"]["label"],
        "options": record["method"]["options"],
        "seed": record["seed"],
        "data": job.source.name,
        "classifier": job.classifier.name,
        "preprocessing": job.classifier.preprocessing.in_full(),
        "class_folders": job.classes.folders,
        "sampler": record["projection"] and record["projection"]["label"],
        "record": record["path"],
    }
    return dict(record["result"]) | about


def _compare(job: "Job", runs: "list[Run]", worker: "Worker") -> None:
    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.cli.sweep import Sweep

    records, counts = Sweep(runs, worker).finish()
    if worker.rank.number:
        return
    tables = [table for table in build_tables(records.values()) if table.has_figures]
    lines = [tables_as_text(tables), ""] if tables else []
    if records and not tables:
        lines.append("There are no labels, so the errors are unknown. --json has each run's verdict.")
    lines.append("Runs done: {ran}. Finished before: {skipped}. All are recorded for `dtape report`.".format(**counts))
    documents = [_document(job, record) for record in records.values()]
    show(job.common.json, {"runs": documents} | counts, "\n".join(lines))


def adapt(
    images: DataOptions,
    classifier: ModelOptions,
    results: ResultOptions,
    learning: MethodOptions,
    sampling: SamplerOptions,
    projection: ProjectionOptions,
    common: Common,
    setting: Setting = "sudden",
    order: Annotated[
        str, Option(metavar="NAME", help="Of the corruptions: standard, or shuffled by --seed.")
    ] = "standard",
    rounds: Annotated[int, Option(min=1, max=100_000, metavar="N", help="Play the stream N times.")] = 1,
    seeds: Seeds = 1,
    shard: Shard = "0/1",
    batch_size: BatchSize = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE.csv", help="For some or all images: the columns path (or index) and label.")
    ] = None,
    no_project: NoProject = False,
    gallery: Gallery = False,
) -> None:
    """Adapt a classifier to drifted images, and say whether that helps.

    \b
    dtape adapt --data photos/ --model my_net.py:build --predictions out.csv
    dtape adapt --data photos/ --model hf:my-model --to-label sample.csv
    dtape adapt --data tuesday/ --model my_net.py:build --state camera.state
    dtape adapt --data ImageNet-C --model timm:resnet50.tv_in1k --method bn
    dtape adapt --method tent --method roid --option lr=1e-3,1e-4 --seeds 3
    dtape adapt --data CIFAR-10-C --model robustbench:Standard --setting gradual
    """
    from dtape_cli.cli.job import Job
    from dtape_cli.cli.parsing import parse_method_options
    from dtape_cli.user_code import is_file_spec, split_spec

    job = Job(common, images, classifier, projection, sampling, labels=labels)
    job.shifts(setting)  # a misspelt name should not wait for torch to load
    worker, values = job.worker(shard), parse_method_options(learning)
    method_files = [split_spec(name)[0] for name in learning.method or () if is_file_spec(name)]
    outputs = checked_outputs(results, job, setting, [*method_files, learning.clean])
    from dtape_cli.cli.sweep import combinations, one_for_each_plan

    names: list[str | None] = [*dict.fromkeys(learning.method or ())] or [None]
    methods = combinations([job.method(name, setting=setting) for name in names], values)
    is_sweep = len(methods) * seeds * worker.part.of > 1
    if is_sweep and results.paths:
        raise UserError(f"{results.paths[0]} can hold the result of one run, and these are several. Run them singly.")
    shown_by = "--gallery" if gallery and job.source.corruptions else None
    samplers = _samplers(job, methods, "--restored" if results.restored else shown_by)
    runs = [
        job.run(method, own, setting, batch_size, order, rounds, seed, varies_order=seeds > 1, gallery=gallery)
        for method, own in zip(methods, samplers, strict=True)
        for seed in range(job.seed, job.seed + seeds)
    ]
    if results.top_k > job.classifier.model.classes:
        raise UserError(f"The classifier has {job.classifier.model.classes} classes. Lower --top-k to that.")
    if learning.clean:
        _add_clean_images(job, runs, learning.clean)
    job.projections(job.classifier.size).may_project = not no_project
    used = list(dict.fromkeys(sampler for own in samplers for sampler in own))
    named = ", ".join(dict.fromkeys(method.name for method in methods))
    job.announce(used, job.classifier.size, job.classifier, method=named, setting=setting, device=job.device)
    for run in one_for_each_plan(runs):
        if run.recipe.samplers and not job.chosen_sampler:
            _stop_if_cached_otherwise(run, job.workspace.projections)
    if is_sweep:
        _compare(job, runs, worker)
        return

    with redirect_stdout(sys.stderr):  # the user's method may print
        record = runs[0].execute(outputs)
    lines = [findings(record, results), "", *(printable(f"Wrote {path}") for path in results.paths)]
    lines.append("The run is recorded for `dtape report`.")
    show(common.json, _document(job, record), "\n".join(lines))
