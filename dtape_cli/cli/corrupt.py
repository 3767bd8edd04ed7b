"""dtape corrupt"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dtape_cli.cli.options import BitDepth, Force, Json, Limit, Seed, Workdir
from dtape_cli.cli.output import show
from dtape_cli.errors import UserError


def corrupt(
    src: Annotated[Path, Argument(help="Clean images: a folder, .npy or .npz.")],
    dest: Annotated[Path, Argument(help="The folder to write.")],
    corruption: Annotated[list[str] | None, Option(metavar="NAME", help="Repeatable. Default: all 19.")] = None,
    severity: Annotated[list[int] | None, Option(metavar="N", help="Repeatable. Default: 1 to 5.")] = None,
    limit: Limit = None,
    size: Annotated[int, Option(min=4, max=4096, metavar="N", help="Side of the images that are written.")] = 32,
    bit_depth: BitDepth = None,
    seed: Seed = None,
    no_labels: Annotated[bool, Option("--no-labels", help="Ignore labels and class folders.")] = False,
    force: Force = False,
    json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Corrupt clean images, and write them in the CIFAR-10-C layout.

    Above 64 pixels they have ImageNet-C's strength.

    \b
    dtape corrupt cifar10_test.npz my-cifar-c --severity 5
    dtape corrupt photos/ photos-c --corruption fog --limit 500
    """
    from dtape_cli.datasets.base import Dataset, Shift
    from dtape_cli.datasets.corruptions import CHUNK
    from dtape_cli.datasets.corruptions import corrupt as apply
    from dtape_cli.datasets.corruptions.levels import LARGEST_SMALL
    from dtape_cli.datasets.manifest import Manifest
    from dtape_cli.datasets.names import ALL_CORRUPTIONS, SEVERITIES
    from dtape_cli.datasets.opening import open_source
    from dtape_cli.datasets.writing import source_digest, write_benchmark
    from dtape_cli.digests import digest_of
    from dtape_cli.experiment.streams import check_shifts
    from dtape_cli.files import require_outside
    from dtape_cli.limits import require_memory
    from dtape_cli.progress import log

    names, severities = list(dict.fromkeys(corruption or ALL_CORRUPTIONS)), sorted(set(severity or SEVERITIES))
    check_shifts(names, severities)
    require_outside(dest, [src])
    source = open_source(src, not no_labels, bit_depth)
    if source.corruptions:
        raise UserError(f"{src} is already in the CIFAR-10-C layout. Give clean images.")
    if src.resolve().is_relative_to(dest.resolve()):
        raise UserError(f"{src} is inside {dest}, where it could be overwritten. Choose another folder.")
    dataset = Dataset(source, size, limit, shuffle=not source.classes_are_mixed())
    clean, labels = dataset.pixels(Shift()), None if source.labels is None else source.labels[dataset.rows]
    at_once = CHUNK if size <= LARGEST_SMALL else 2
    require_memory(clean.nbytes + 48 * at_once * clean[0].nbytes, "Corrupting", "Lower --size or --limit.")
    log.info(f"data: {source.name}, {len(clean):,} images at {size} pixels")

    folders = None if source.class_folders is None else list(source.class_folders)
    digest = source_digest(clean, labels)
    if size > LARGEST_SMALL:  # so that a folder that 0.1.0 began, with CIFAR's constants, is never continued
        digest = digest_of([digest, "ImageNet-C"])
    plan = Manifest(names, severities, len(clean), seed or 0, digest, folders)
    write_benchmark(dest, plan, lambda name, level: apply(clean, name, level, plan.seed), size, labels, clean, force)
    text = f"Wrote {dest}: {len(clean):,} images, severity {', '.join(map(str, severities))}, {', '.join(names)}"
    show(json, {"folder": str(dest), "corruptions": names, "severities": severities, "count": len(clean)}, text)
