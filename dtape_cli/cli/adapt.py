"""dtape adapt"""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dtape_cli.cli.flags import for_the_terminal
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
    Setting,
)
from dtape_cli.cli.output import rendered, show, tables_as_text
from dtape_cli.cli.results import ResultOptions, checked_outputs
from dtape_cli.errors import UserError
from dtape_cli.text import printable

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


def _findings(record: dict[str, Any], results: ResultOptions) -> str:
    from rich.text import Text

    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.analysis.wording import verdict_sentences

    result = record["result"]
    paragraphs = []
    if "verdict" in result:
        *sentences, headline = map(for_the_terminal, verdict_sentences(result))
        paragraphs.append(rendered([Text(" ".join(sentences)), Text(f"\n{headline}", "bold")]))
    elif result["mean_error"] is not None:
        paragraphs.append(tables_as_text(build_tables([record])))
    if remarks := " ".join(_remarks(result, results)):
        paragraphs.append(rendered([Text(printable(remarks))]))
    return "\n\n".join(paragraphs)


def _remarks(result: dict[str, Any], results: ResultOptions) -> Iterator[str]:
    verdict = result.get("verdict")
    if verdict is None and result["mean_error"] is None:
        yield "There are no labels, so the error is unknown. --predictions writes the results."
    if verdict is None and result["parts"]:
        shares = ", ".join(f"{part} {share:.0f}%" for part, share in result["parts"].items())
        yield f"Parts in use, as shares of the images: {shares}."
    if verdict and verdict["changed"] and results.to_label:
        yield f"Fill in the labels of {results.to_label}, and run this again with --labels in place of --to-label."
    elif verdict and verdict["changed"] and verdict["says"] == "unknown" and not results.state:
        yield "To find out, add --to-label FILE.csv: it lists up to 40 pictures to label."
    if result["health"] and result["health"]["collapsed"]:
        yield "The predictions collapsed into a few classes, so do not rely on them."
    if saved := result.get("saved_model"):
        why = f", since {saved['reason']}" if saved["reason"] else ""
        yield (
            f"The saved model has the {saved['weights']} weights{why}. Run frozen, it agrees with "
            f"{saved['agreement']:.1f}% of this run's predictions."
        )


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
    dtape adapt --data CIFAR-10-C --model robustbench:Standard --setting gradual
    """
    from dtape_cli.cli.job import Job
    from dtape_cli.cli.parsing import parse_method_options
    from dtape_cli.user_code import is_file_spec, split_spec

    job = Job(common, images, classifier, projection, sampling, labels=labels)
    job.shifts(setting)  # a misspelt name should not wait for torch to load
    method_file = split_spec(learning.method)[0] if learning.method and is_file_spec(learning.method) else None
    outputs = checked_outputs(results, job, setting, method_file)
    method = job.method(learning.method, parse_method_options(learning), setting)
    samplers = job.samplers(method.kind.projections)
    for flag, is_asked in (("--restored", results.restored), ("--gallery", gallery and job.source.corruptions)):
        if is_asked and not samplers:
            raise UserError(f"The method {method.name} uses no projections, so it has none to show. Leave out {flag}.")
    run = job.run(method, samplers, setting, batch_size, order=order, rounds=rounds, gallery=gallery)
    if results.top_k > run.classifier.model.classes:
        raise UserError(f"The classifier has {run.classifier.model.classes} classes. Lower --top-k to that.")
    run.recipe.projections.may_project = not no_project
    job.announce(samplers, run.dataset.size, run.classifier, method=method.name, setting=setting, device=job.device)
    if samplers and not job.chosen_sampler:
        _stop_if_cached_otherwise(run, job.workspace.projections)
    with redirect_stdout(sys.stderr):  # the user's method may print
        record = run.execute(outputs)

    result = record["result"]
    lines = [_findings(record, results), "", *(printable(f"Wrote {path}") for path in results.paths)]
    lines.append("The run is recorded for `dtape report`.")
    about = {
        "data": job.source.name,
        "classifier": run.classifier.name,
        "preprocessing": run.classifier.preprocessing.in_full(),
        "class_folders": job.classes.folders,
        "sampler": record["projection"] and record["projection"]["label"],
        "record": record["path"],
    }
    show(common.json, result | about, "\n".join(lines))
