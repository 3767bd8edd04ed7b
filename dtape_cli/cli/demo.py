"""dtape demo"""

from dtape_cli.cli.options import Common, DataOptions, Limit, ModelOptions, ProjectionOptions
from dtape_cli.cli.output import show, tables_as_text

CORRUPTIONS = ["gaussian_noise", "defocus_blur", "snow", "contrast", "jpeg_compression"]  # one of each family
METHODS = ("source", "bn", "dtape", "dtape-plus")


def demo(projection: ProjectionOptions, common: Common, limit: Limit = None) -> None:
    """Show the whole job on the embedded sample and classifier.

    The sample is generated and model-labelled: this is a demonstration, not the benchmark.

    \b
    dtape demo
    """
    from dtape_cli.analysis.adistance import Measurement
    from dtape_cli.analysis.figures import gallery_picture
    from dtape_cli.analysis.formats import as_json
    from dtape_cli.analysis.tables import build_tables
    from dtape_cli.assets import EMBEDDED
    from dtape_cli.cli.adistance import open_clean
    from dtape_cli.cli.job import Job
    from dtape_cli.digests import digest_of
    from dtape_cli.experiment.gallery import collect_gallery
    from dtape_cli.files import write_atomically

    images = DataOptions(EMBEDDED, CORRUPTIONS, limit=limit)
    job = Job(common, images, ModelOptions(EMBEDDED), projection, only_defaults=("device", "precision", "diffusion"))
    runs = [job.run(method, method.kind.projections, "sudden", None) for method in map(job.method, METHODS)]
    samplers = list(dict.fromkeys(sampler for run in runs for sampler in run.recipe.samplers))
    dataset = job.classified_dataset
    projections = job.projections(dataset.size)
    job.announce(samplers, dataset.size, job.classifier, device=job.device)
    records = [run.execute() for run in runs]

    subject = (dataset, job.shifts())
    distance = Measurement(*subject, open_clean(job, None), samplers[0], projections, job.classifier, job.seed, True)
    tables = build_tables([*records, distance.execute(job.workspace.runs)])
    picture = job.workspace.root / f"demo-{digest_of(records[-1]['stream'])[:8]}.png"  # never one of the user's own
    write_atomically(picture, gallery_picture(collect_gallery(*subject, samplers[0], projections), job.source.name))
    show(common.json, as_json(tables) | {"picture": str(picture)}, f"{tables_as_text(tables)}\n\nWrote {picture}")
