"""dtape demo"""

from typing import TYPE_CHECKING

from dtape_cli.cli.options import Common, DataOptions, Limit, ModelOptions, ProjectionOptions
from dtape_cli.cli.output import rendered, show, tables_as_text

if TYPE_CHECKING:
    from dtape_cli.experiment.run import Run

CORRUPTIONS = ["gaussian_noise", "defocus_blur", "snow", "contrast", "jpeg_compression"]  # one of each family
METHODS = ("source", "bn", "dtape", "dtape-plus")
PICTURES_EACH = 2
NEXT = """Next, try your own classifier and pictures, or see these runs as a page:
  dtape adapt --data photos/ --model my_net.py:build
  dtape report --html report.html"""


def _picture(frozen: "Run", best: "Run") -> bytes:
    """The pictures are taken in turn, and not picked for their results."""
    import numpy as np

    from dtape_cli.analysis.figures import views_picture
    from dtape_cli.analysis.formats import short_name
    from dtape_cli.datasets.base import Shift
    from dtape_cli.devices import to_pixels, to_tensor
    from dtape_cli.diffusion.equalising import equalise

    dataset, recipe, shifts = best.dataset, best.recipe, best.stream.shifts
    segments = np.repeat(np.arange(len(shifts)), PICTURES_EACH)
    positions = np.arange(len(segments)) % len(dataset)
    corrupted = np.concatenate([dataset.read(shift, positions[segments == n]) for n, shift in enumerate(shifts)])
    views = {"clean (not shown\nto the models)": dataset.read(Shift(), positions), "corrupted": corrupted}
    if recipe.method.takes("reference"):
        bands = recipe.projections.projector.reference.bands_at(dataset.size)
        views["equalised"] = to_pixels(equalise(to_tensor(corrupted), bands))
    for name, sampler in zip(("restored", "restored more"), recipe.samplers, strict=False):
        views[name] = recipe.projections.of(sampler, corrupted)

    def answers(run: "Run") -> list[tuple[str, bool]]:
        assert run.labels is not None
        pairs = zip(run.outcome.predictions.numpy()[segments, positions].tolist(), run.labels[positions], strict=True)
        return [(run.classes.name(predicted), predicted == label) for predicted, label in pairs]

    headings = [short_name(str(shifts[number].corruption)) for number in segments.tolist()]
    return views_picture(views, headings, {"before": answers(frozen), f"after {recipe.method.name}": answers(best)})


def demo(projection: ProjectionOptions, common: Common, limit: Limit = None) -> None:
    """Show the whole job on the embedded sample and classifier.

    The sample is generated and model-labelled: this is a demonstration, not the benchmark.

    \b
    dtape demo
    """
    from rich.text import Text

    from dtape_cli.analysis.adistance import Measurement
    from dtape_cli.analysis.formats import as_json
    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.assets import EMBEDDED
    from dtape_cli.cli.adistance import open_clean
    from dtape_cli.cli.job import Job
    from dtape_cli.digests import digest_of
    from dtape_cli.files import write_atomically

    images = DataOptions(EMBEDDED, CORRUPTIONS, limit=limit)
    job = Job(common, images, ModelOptions(EMBEDDED), projection, only_defaults=("device", "precision", "diffusion"))
    runs = [job.run(method, method.kind.projections, "sudden", None) for method in map(job.method, METHODS)]
    samplers = list(dict.fromkeys(sampler for run in runs for sampler in run.recipe.samplers))
    dataset = job.classified_dataset
    job.announce(samplers, dataset.size, job.classifier, device=job.device)
    records = [run.execute() for run in runs]
    subject = (dataset, job.shifts(), open_clean(job, None), samplers[0], job.projections(dataset.size))
    tables = build_tables([*records, Measurement(*subject, job.classifier, job.seed, True).execute(job.workspace.runs)])

    errors = [record["result"]["mean_error"] for record in records]
    best = min(range(1, len(runs)), key=errors.__getitem__)
    picture = job.workspace.root / f"demo-{digest_of(records[-1]['stream'])[:8]}.png"  # never one of the user's own
    write_atomically(picture, _picture(runs[0], runs[best]))
    words = (
        f"Under noise, blur, snow, low contrast and JPEG, the frozen classifier gets {errors[0]:.0f}% of the pictures "
        f"wrong. With {METHODS[best]}, the best of the methods, it gets {errors[best]:.0f}% wrong, without labels."
    )
    text = [tables_as_text(tables[:1]), rendered([Text(words)]), f"Its views of ten pictures: {picture}", NEXT]
    show(common.json, as_json(tables) | {"picture": str(picture)}, "\n\n".join(text))
