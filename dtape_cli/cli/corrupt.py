"""dtape corrupt"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dtape_cli.cli.options import BitDepth, Force, Json, Limit, Seed, Workdir
from dtape_cli.cli.output import show
from dtape_cli.errors import UserError
from dtape_cli.limits import LARGEST_SIZE


def corrupt(
    src: Annotated[Path, Argument(metavar="SRC", help="Clean images: a folder, .npy or .npz.")],
    dest: Annotated[Path, Argument(metavar="DEST", help="The folder to write.")],
    corruption: Annotated[list[str] | None, Option(metavar="NAME", help="Repeatable. Default: all 19.")] = None,
    severity: Annotated[list[int] | None, Option(metavar="N", help="Repeatable. Default: 1 to 5.")] = None,
    limit: Limit = None,
    size: Annotated[
        int, Option(min=4, max=LARGEST_SIZE, metavar="N", help="Side of the images that are written.")
    ] = 32,
    crop: Annotated[
        float | None,
        Option(min=0.1, max=1, metavar="SHARE", help="Of the resized side. Default: 1, or 0.875 above 64 pixels."),
    ] = None,
    bit_depth: BitDepth = None,
    seed: Seed = None,
    no_labels: Annotated[bool, Option("--no-labels", help="Ignore labels and class folders.")] = False,
    force: Force = False,
    json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Corrupt clean images, and write them in the CIFAR-10-C layout.

    Above 64 pixels they have ImageNet-C's crop, strength and JPEG step.

    \b
    dtape corrupt cifar10_test.npz my-cifar-c --severity 5
    dtape corrupt photos/ photos-c --corruption fog --limit 500
    """
    from dtape_cli.datasets.corrupting import write_corrupted
    from dtape_cli.datasets.corruptions.levels import IMAGENET_C_FRAMING
    from dtape_cli.datasets.dataset import Dataset
    from dtape_cli.datasets.names import ALL_CORRUPTIONS, LARGEST_SMALL, SEVERITIES
    from dtape_cli.datasets.opening import open_source
    from dtape_cli.datasets.pixels import WHOLE
    from dtape_cli.experiment.streams import check_shifts
    from dtape_cli.files import require_apart
    from dtape_cli.progress import log

    names, severities = list(dict.fromkeys(corruption or ALL_CORRUPTIONS)), sorted(set(severity or SEVERITIES))
    check_shifts(names, severities)
    require_apart(dest, src)
    source = open_source(src, not no_labels, bit_depth)
    if source.corruptions:
        raise UserError(f"{src} is already a corrupted benchmark. Give clean images.")
    framing = IMAGENET_C_FRAMING if size > LARGEST_SMALL else WHOLE
    framing = replace(framing, crop=crop or framing.crop)
    dataset = Dataset(source, size, limit, not source.classes_are_mixed(), framing)
    count = len(dataset)
    log.info(f"data: {source.name}, {count:,} images at {size} pixels")
    write_corrupted(dest, dataset, names, severities, seed or 0, force)
    text = f"Wrote {dest}: {count:,} images, severity {', '.join(map(str, severities))}, {', '.join(names)}"
    show(json, {"folder": str(dest), "corruptions": names, "severities": severities, "count": count}, text)
