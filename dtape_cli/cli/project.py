"""dtape project"""

import json
import os
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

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
)
from dtape_cli.cli.output import show
from dtape_cli.errors import UserError

if TYPE_CHECKING:
    from dtape_cli.cache.planning import Part


def _parse_shard(text: str) -> "Part":
    from dtape_cli.cache.planning import Part

    number, _, of = text.partition("/")
    if not (number.isdecimal() and of.isdecimal() and int(number) < int(of) < 2**31):
        raise UserError(f"--shard {text} is not I/N with I from 0 to N - 1. The first of four is --shard 0/4.")
    return Part(int(number), int(of))


def _totals_over_ranks(own: dict[str, Any], rank: "Part") -> dict[str, Any] | None:
    """Rank 0 speaks for all. They meet in torchrun's own store, so they need no process group."""
    from torch.distributed.rendezvous import rendezvous

    store, *_ = next(rendezvous("env://", timeout=timedelta(days=365)))
    prefix = f"dtape/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    store.set(f"{prefix}/{rank.number}", json.dumps(own))
    if rank.number:
        return None
    each = [json.loads(store.get(f"{prefix}/{number}")) for number in range(rank.of)]
    return {key: (max if key == "seconds" else sum)(totals[key] for totals in each) for key in own}


def project(
    images: DataOptions,
    framing: FramingOptions,
    sampling: SamplerOptions,
    projection: ProjectionOptions,
    common: Common,
    setting: Setting = "sudden",
    method: MethodName = None,
    shard: Annotated[str, Option(metavar="I/N", help="Only share I (from 0) of N, for job arrays.")] = "0/1",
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
    from dtape_cli.cache.planning import Part, Plan
    from dtape_cli.cli.job import Job

    images.no_labels = True
    job = Job(common, images, ModelOptions(**vars(framing)), projection, sampling)
    shifts = job.complete_shifts(setting)
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    rank = Part(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if is_torchrun else Part()
    part = _parse_shard(shard).split(rank)
    job.common.yes |= rank.of > 1
    is_named = method or "method" in job.defaults
    samplers = job.samplers(job.method(method).kind.projections) if is_named else job.default_samplers(setting)
    dataset = job.projected_dataset(samplers)
    job.announce(samplers, dataset.size)
    projections = job.projections(dataset.size)
    projections.require_size(samplers, dataset.size)
    projections.stores_all, projections.verify = True, verify
    projections.projector.batch_size, projections.projector.job_size = batch_size, len(set(shifts)) * len(dataset)

    plan = Plan(projections, dataset, shifts, samplers, part)
    with dataset:
        plan.fill(plan.announce(job.confirm_long_job))
    reused = plan.own_images() * len(samplers) - projections.projected
    own = {"projected": projections.projected, "reused": reused, "seconds": projections.seconds}
    if totals := _totals_over_ranks(own, rank) if rank.of > 1 else own:
        text = "Projected {projected:,} images in {seconds:.1f} s, and reused {reused:,}.".format(**totals)
        show(common.json, totals | {"data": job.source.name, "sampler": " + ".join(s.label for s in samplers)}, text)
