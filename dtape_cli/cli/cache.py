"""Look after the projections.

\b
dtape cache list
dtape cache prune paper
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dtape_cli.cli import output
from dtape_cli.cli.options import (
    Common,
    DataOptions,
    Force,
    FramingOptions,
    Json,
    ModelOptions,
    ProjectionOptions,
    SamplerOptions,
    Setting,
    Workdir,
    Yes,
)
from dtape_cli.errors import UserError, require_choice
from dtape_cli.text import printable


def list_(workdir: Workdir = None, json: Json = False) -> None:
    """Show what is cached, a line for each recipe.

    \b
    dtape cache list --json
    """
    from dtape_cli.cache.upkeep import shards_by_recipe, summarise
    from dtape_cli.limits import describe_bytes
    from dtape_cli.workspace import Workspace

    folder = Workspace.at(workdir).projections
    recipes = [summarise(name, shards) for name, shards in shards_by_recipe(folder).items()]
    line = "{recipe}: {images:,} images in {shards} shards, {size}; "
    line += "{sampler} on {diffusion}, {precision}, projection seed {projection_seed}"
    lines = [printable(line.format(**recipe, size=describe_bytes(recipe["bytes"]))) for recipe in recipes]
    output.show(
        json, {"folder": str(folder), "recipes": recipes}, "\n".join(lines) or f"{folder} holds no projections."
    )


def verify(workdir: Workdir = None, json: Json = False) -> None:
    """Check every shard against its checksums, and set damaged ones aside.

    \b
    dtape cache verify
    """
    from dtape_cli.cache.shards import readable_shards, shard_paths
    from dtape_cli.workspace import Workspace

    paths = shard_paths(Workspace.at(workdir).projections)
    intact = {shard.path for shard in readable_shards(paths, check_images=True)}
    damaged = [str(path) for path in paths if path not in intact]
    output.show(
        json,
        {"intact": len(intact), "damaged": damaged},
        f"{len(intact)} shards are intact, and {len(damaged)} damaged.",
    )
    if damaged:
        raise UserError("The cache had damaged shards. Run `dtape project` again to recompute their images.")


def export(
    dest: Annotated[Path, Argument(metavar="DEST", help="The folder to write.")],
    images: DataOptions,
    framing: FramingOptions,
    sampling: SamplerOptions,
    projection: ProjectionOptions,
    common: Common,
    kind: Annotated[str, Option("--format", metavar="NAME", help="png, or cifar-c for that layout.")] = "png",
    setting: Setting = "sudden",
    force: Force = False,
) -> None:
    """Write the projections of some data out as files. Costly ones must be in the cache.

    \b
    dtape cache export pictures/ --corruption gaussian_noise
    dtape cache export projected-c/ --data CIFAR-10-C --format cifar-c
    """
    from dtape_cli.cache.export import export_benchmark, export_pictures
    from dtape_cli.cache.planning import Plan
    from dtape_cli.cli.job import Job
    from dtape_cli.files import require_apart

    require_choice("format", kind, ("png", "cifar-c"))
    images.no_labels |= kind == "png"
    job = Job(common, images, ModelOptions(**vars(framing)), projection, sampling)
    job.require_outside_inputs(dest)
    require_apart(dest, Path(job.source.name))
    sampler = job.first_sampler(setting)
    dataset, shifts = job.projected_dataset([sampler]), list(dict.fromkeys(job.shifts(setting)))
    projections = job.projections(dataset.size)
    job.announce([sampler], dataset.size)
    if projections.is_stored(sampler):
        projections.may_project = False
        Plan(projections, dataset, shifts, [sampler]).announce()
    (export_pictures if kind == "png" else export_benchmark)(dest, dataset, shifts, sampler, projections, force)
    count = len(shifts) * len(dataset)
    output.show(common.json, {"folder": str(dest), "images": count}, f"Wrote {count:,} projections to {dest}")


def prune(
    selected: Annotated[
        list[str] | None, Argument(metavar="[RECIPE_OR_SAMPLER]...", help="As `cache list` names them.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="Every projection, and the galleries of images.")] = False,
    yes: Yes = False,
    workdir: Workdir = None,
    json: Json = False,
) -> None:
    """Delete damaged, abandoned and superseded files, and the recipes that you name. It asks first.

    \b
    dtape cache prune
    dtape cache prune blur --yes
    """
    from dtape_cli.cache.upkeep import Removal, plan_pruning
    from dtape_cli.experiment.gallery import gallery_paths
    from dtape_cli.limits import describe_bytes
    from dtape_cli.progress import log
    from dtape_cli.workspace import Workspace

    workspace = Workspace.at(workdir)
    removals = plan_pruning(workspace.projections, workspace.checkpoints, selected or [], everything)
    if everything:
        removals += [Removal(path, "gallery", path.stat().st_size) for path in gallery_paths(workspace.runs)]
    size = sum(removal.size for removal in removals)
    for removal in removals:
        log.info(f"{removal.reason}: {removal.path} ({describe_bytes(removal.size)})")
    summary = f"{len(removals)} files ({describe_bytes(size)})"
    if removals and not yes:
        if not output.can_ask():
            raise UserError(f"Nothing was deleted. Add --yes to delete these {summary}.")
        output.ask(f"Delete these {summary}?")
    for removal in removals:
        removal.path.unlink(missing_ok=True)
    output.show(json, {"deleted": [str(removal.path) for removal in removals], "bytes": size}, f"Deleted {summary}.")
