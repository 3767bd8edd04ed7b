"""dtape adapt"""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dtape_cli.cli.options import (
    BatchSize,
    Common,
    DataOptions,
    Force,
    Gallery,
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


def _closing_lines(result: dict[str, Any], wrote_predictions: bool) -> Iterator[str]:
    if result["mean_error"] is None:
        hint = "" if wrote_predictions else " --predictions writes the results."
        yield f"There are no labels, so the error is unknown.{hint}"
    if parts := result["parts"]:
        shares = ", ".join(f"{part} {share:.0f}%" for part, share in parts.items())
        yield f"Parts in use, as shares of the images: {shares}."
    if health := result["health"]:
        words = "Health at the end: {agreement:.0f}% agreement with the frozen model, spread {spread:.1f} classes."
        yield words.format(**health)
    if saved := result.get("saved_model"):
        why = f", since {saved['reason']}" if saved["reason"] else ""
        yield (
            f"The saved model has the {saved['weights']} weights{why}. Run frozen, it agrees with "
            f"{saved['agreement']:.1f}% of this run's predictions."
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
    state: Annotated[
        Path | None, Option(metavar="FILE", help="Go on from this state if it exists, and write it at the end.")
    ] = None,
    no_project: NoProject = False,
    gallery: Gallery = False,
    force: Force = False,
) -> None:
    """Adapt a classifier online, from images and their projections.

    \b
    dtape adapt --data CIFAR-10-C --model robustbench:Standard --setting gradual
    dtape adapt --data photos/ --model my_net.py:build --predictions out.csv
    dtape adapt --data tuesday/ --model my_net.py:build --state camera.state
    dtape adapt --data ImageNet-C --model timm:resnet50.tv_in1k --method bn
    """
    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.cli.job import Job
    from dtape_cli.cli.parsing import parse_method_options
    from dtape_cli.files import Output
    from dtape_cli.user_code import is_file_spec, split_spec

    written = [path for path in (predictions, save_model, state) if path]
    if len({path.resolve() for path in written}) < len(written):
        raise UserError("Two of --predictions, --save-model and --state name the same file. Give each its own.")
    if state and setting == "reset":
        raise UserError("The reset setting starts afresh, so it would lose the state. Leave out --state.")
    job = Job(common, images, classifier, projection, sampling)
    job.shifts(setting)  # a misspelt name should not wait for torch to load
    method_file = split_spec(learning.method)[0] if learning.method and is_file_spec(learning.method) else None

    def checked(path: Path | None, *inputs: Path | None) -> Output | None:
        if path is None:
            return None
        job.require_outside_inputs(path, method_file, *inputs)
        return Output.checked(path, force, claims=job.workspace.checkpoints)

    outputs = checked(predictions, job.model.weights), checked(save_model)
    if state:
        job.require_outside_inputs(state, method_file, job.model.weights)
        Output.checked(state, force=True)
    method = job.method(learning.method, parse_method_options(learning), setting)
    samplers = job.samplers(method.kind.projections)
    if gallery and not samplers:
        raise UserError(f"The method {method.name} uses no projections, so it has no gallery. Leave out --gallery.")
    run = job.run(method, samplers, setting, batch_size, order=order, rounds=rounds, gallery=gallery)
    run.recipe.projections.may_project = not no_project
    job.announce(samplers, run.dataset.size, run.classifier, method=method.name, setting=setting, device=job.device)
    if samplers and not job.chosen_sampler:
        _stop_if_cached_otherwise(run, job.workspace.projections)
    with redirect_stdout(sys.stderr):  # the user's method may print
        record = run.execute(*outputs, state)

    result = record["result"]
    lines = [tables_as_text(build_tables([record])), "", *_closing_lines(result, predictions is not None)]
    lines += [f"Wrote {path}" for path in (record["path"], *written)]
    about = {
        "data": job.source.name,
        "classifier": run.classifier.name,
        "preprocessing": run.classifier.preprocessing.in_full(),
        "class_folders": job.classes.folders,
        "sampler": record["projection"] and record["projection"]["label"],
        "record": record["path"],
    }
    show(common.json, result | about, "\n".join(lines))
