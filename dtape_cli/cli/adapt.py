"""dtape adapt"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtape_cli.cli.options import (
    BatchSize,
    Common,
    DataOptions,
    Force,
    MethodOptions,
    ModelOptions,
    NoProject,
    ProjectionOptions,
    SamplerOptions,
    Setting,
)
from dtape_cli.cli.output import show, tables_as_text
from dtape_cli.errors import UserError

if TYPE_CHECKING:
    from dtape_cli.experiment.run import Run


def _stop_if_cached_otherwise(run: "Run") -> None:
    """Someone who paid for another sampler's projections has probably just forgotten to name it."""
    from dtape_cli.cache.upkeep import cached_samplers
    from dtape_cli.diffusion.settings import PLUS_VIEWS, Fast

    defaults = {Fast(), *PLUS_VIEWS, *run.samplers}
    if others := [sampler for sampler in cached_samplers(run.projector.folder) if sampler not in defaults]:
        missing = run.projector.count_missing([*run.samplers, *others], run.image_sets)[1]
        if all(missing[sampler] for sampler in run.samplers) and (held := [s for s in others if not missing[s]]):
            raise UserError(
                f"This stream is cached under the sampler {held[0].label}, and not under the default. Add "
                f"`{held[0].flags}` to use that, or run `dtape project` with this data, setting and method first."
            )


def adapt(
    images: DataOptions,
    classifier: ModelOptions,
    learning: MethodOptions,
    sampling: SamplerOptions,
    projection: ProjectionOptions,
    common: Common,
    setting: Setting = "sudden",
    order: Annotated[
        str, Option(metavar="NAME", help="Of the corruptions: standard, or shuffled by --seed.")
    ] = "standard",
    rounds: Annotated[int, Option(min=1, max=100_000, metavar="N", help="Play the stream N times.")] = 1,
    batch_size: BatchSize = None,
    predictions: Annotated[Path | None, Option(metavar="FILE.csv", help="Write each image's prediction.")] = None,
    save_model: Annotated[Path | None, Option(metavar="FILE", help="Write the adapted weights (safetensors).")] = None,
    no_project: NoProject = False,
    force: Force = False,
) -> None:
    """Adapt a classifier online, from images and their projections.

    \b
    dtape adapt --data CIFAR-10-C --model robustbench:Standard --setting gradual
    dtape adapt --data photos/ --model my_net.py:build --predictions out.csv
    """
    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.cli.job import Job, parse_method_options
    from dtape_cli.files import require_new_file

    if predictions and save_model and predictions.resolve() == save_model.resolve():
        raise UserError("--predictions and --save-model name the same file. Give each its own.")
    job = Job(common, images, classifier, projection, sampling)
    for output in filter(None, (predictions, save_model)):
        require_new_file(output, force, claims=job.workspace.checkpoints)
    job.shifts(setting)  # a misspelt name should not wait for torch to load
    job.projector.may_project = not no_project
    method = job.method(learning.method, parse_method_options(learning))
    run = job.run(method, job.samplers(method.kind.projections), setting, batch_size, order=order, rounds=rounds)
    job.announce(run.samplers, run.classifier, method=method.name, setting=setting, device=job.device)
    if run.samplers and not job.chosen_sampler:
        _stop_if_cached_otherwise(run)
    with redirect_stdout(sys.stderr):  # the user's method may print
        record = run.execute(predictions, save_model)

    result, lines = record["result"], [tables_as_text(build_tables([record])), ""]
    if result["mean_error"] is None:
        lines.append(
            "There are no labels, so the error is unknown." + (not predictions) * " --predictions writes the results."
        )
    if health := result["health"]:
        lines.append(
            "Health at the end: {agreement:.0f}% agreement with the frozen model, spread {spread:.1f} classes.".format(
                **health
            )
        )
    lines += [f"Wrote {path}" for path in (record["path"], predictions, save_model) if path]
    sampler = record["projection"] and record["projection"]["label"]
    names = {"data": job.source.name, "classifier": run.classifier.name, "sampler": sampler, "record": record["path"]}
    show(common.json, result | names, "\n".join(lines))
