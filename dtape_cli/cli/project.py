"""dtape project"""

from typing import Annotated

from typer import Option

from dtape_cli.cli.options import (
    Common,
    DataOptions,
    FramingOptions,
    MethodName,
    ModelOptions,
    ProjectionOptions,
    SamplerOptions,
    Setting,
    Shard,
)
from dtape_cli.cli.output import show


def project(
    images: DataOptions,
    framing: FramingOptions,
    sampling: SamplerOptions,
    projection: ProjectionOptions,
    common: Common,
    setting: Setting = "sudden",
    method: MethodName = None,
    shard: Shard = "0/1",
    verify: Annotated[bool, Option("--verify", help="Check cached shards too, and recompute damaged ones.")] = False,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Images a UNet pass. Default: what suits the device.")
    ] = None,
) -> None:
    """Project images toward the source domain, and cache them.

    \b
    dtape project --corruption gaussian_noise
    dtape project --data CIFAR-10-C --setting gradual --sampler paper
    dtape project --data photos/ --model timm:resnet50 --diffusion my-ddpm-224/
    torchrun --nproc-per-node 8 -m dtape_cli project --data CIFAR-10-C
    """
    from dtape_cli.cache.planning import Plan
    from dtape_cli.cli.job import Job
    from dtape_cli.datasets.names import CIFAR_SIZE

    images.no_labels = True
    job = Job(common, images, ModelOptions(**vars(framing)), projection, sampling)
    shifts = job.complete_shifts(setting)
    worker = job.worker(shard)
    declared = job.declared_samplers(method, setting)
    dataset = job.projected_dataset(job.samplers(declared(CIFAR_SIZE)))  # any size tells whether they need a model
    samplers = job.samplers(declared(dataset.size))
    job.announce(samplers, dataset.size)
    projections = job.projections(dataset.size)
    projections.require_size(samplers, dataset.size)
    projections.stores_all, projections.verify = True, verify
    projections.projector.batch_size, projections.projector.job_size = batch_size, len(set(shifts)) * len(dataset)

    plan = Plan(projections, dataset, shifts, samplers, worker.part)
    with dataset:
        plan.fill(plan.announce(job.confirm_long_job))
    reused = plan.own_images() * len(samplers) - projections.projected
    own = {"projected": projections.projected, "reused": reused, "seconds": projections.seconds}
    if each := worker.gather(own):
        totals = {key: (max if key == "seconds" else sum)(one[key] for one in each) for key in own}
        text = "Projected {projected:,} images in {seconds:.1f} s, and reused {reused:,}.".format(**totals)
        show(common.json, totals | {"data": job.source.name, "sampler": " + ".join(s.label for s in samplers)}, text)
