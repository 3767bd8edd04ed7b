"""dtape adistance"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from dtape_cli.cli.options import (
    Clean,
    Common,
    DataOptions,
    Gallery,
    ModelOptions,
    NoProject,
    ProjectionOptions,
    SamplerOptions,
)
from dtape_cli.cli.output import show, tables_as_text
from dtape_cli.errors import UserError, require_choice

if TYPE_CHECKING:
    from dtape_cli.cli.job import Job
    from dtape_cli.datasets.base import Source


def open_clean(job: "Job", clean: Path | None) -> "Source":
    from dtape_cli.datasets.opening import open_source
    from dtape_cli.files import require_outside

    known = job.source.clean
    if not (path := clean or job.defaults.get("clean") or (known and known.exists() and known)):
        raise UserError(
            f"The clean images of {job.source.name} are not known. Give --clean PATH; for the official CIFAR-10-C, "
            "run `dtape fetch cifar-10`."
        )
    require_outside(job.workspace.runs, [Path(path)], "Give --workdir a folder outside your data.")
    return open_source(path, with_labels=False, bit_depth=job.data.bit_depth)


def adistance(
    images: DataOptions,
    classifier: ModelOptions,
    sampling: SamplerOptions,
    projection: ProjectionOptions,
    common: Common,
    clean: Clean = None,
    on: Annotated[str, Option(metavar="SPACE", help="features (the classifier's) or pixels.")] = "features",
    no_project: NoProject = False,
    gallery: Gallery = False,
) -> None:
    """Measure how far corrupted and projected images are from clean ones.

    Where projections are costly and no --corruption is named, it covers what the cache holds.
    0 is alike, and 2 is fully separable.

    \b
    dtape adistance
    dtape adistance --data CIFAR-10-C --clean cifar10_test.npz --on pixels
    """
    from dtape_cli.cli.job import Job

    require_choice("space", on, ("features", "pixels"))
    if on == "pixels" and (classifier.model or classifier.weights or classifier.mean or classifier.std):
        raise UserError("--on pixels uses no classifier. Leave out its options.")
    images.no_labels = True
    job = Job(common, images, classifier, projection, sampling)
    shifts, clean_source = job.shifts(), open_clean(job, clean)
    from dtape_cli.analysis.adistance import Measurement, cached_part
    from dtape_cli.analysis.tables import build_tables

    sampler = job.first_sampler()
    loaded = job.classifier if on == "features" else None
    dataset = job.classified_dataset if loaded else job.dataset(job.projection_size([sampler]))
    projections = job.projections(dataset.size)
    projections.may_project = not no_project
    projections.require_size([sampler], dataset.size)
    job.announce([sampler], dataset.size, loaded, on=on)
    if job.source.corruptions and not images.corruption and (projections.is_stored(sampler) or no_project):
        job.data.corruption = list(job.source.corruptions)
        job.data.severity = images.severity or sorted(job.source.severities, reverse=True)
        shifts, rows = cached_part(dataset, job.shifts(), sampler, projections)
        dataset = dataset.with_rows(rows)

    subject = (dataset, shifts, clean_source, sampler, projections, loaded)
    distance = Measurement(*subject, job.seed, job.keeps_gallery(gallery), job.confirm_long_job)
    record = distance.execute(job.workspace.runs)
    names = {"data": job.source.name, "classifier": loaded and loaded.name, "sampler": sampler.label}
    show(common.json, record["result"] | names | {"record": record["path"]}, tables_as_text(build_tables([record])))
