"""The parts of a record that describe the data and its projections, by content."""

import hashlib
from collections.abc import Iterable, Sequence

from dtape_cli.cache.keys import image_keys
from dtape_cli.cache.projector import Projector
from dtape_cli.datasets.pixels import Pixels, Rows
from dtape_cli.diffusion.settings import PRECISIONS, Sampler
from dtape_cli.experiment.records import Record


def describe_inputs(
    sets: Iterable[Pixels], labels: Rows | None, samplers: Sequence[Sampler], projector: Projector
) -> tuple[str, Record | None]:
    """The digest of the images and labels, and what made their projections."""
    digest = hashlib.sha256(b"" if labels is None else labels.astype("<i8").tobytes())
    precisions: set[str] = set()
    for pixels in sets:
        keys = image_keys(pixels)
        digest.update(keys.tobytes())
        precisions.update(*(projector.index(sampler).precisions(keys) for sampler in samplers))
    if not samplers:
        return digest.hexdigest(), None
    uses_unet = any(sampler.passes for sampler in samplers)
    return digest.hexdigest(), {
        "label": " + ".join(sampler.label for sampler in samplers),
        "samplers": [sampler.describe() for sampler in samplers],
        "diffusion": projector.diffusion if uses_unet else None,
        "denoiser": projector.identity.digest if uses_unet else None,
        "seed": projector.seed if uses_unet else 0,
        "precision": "+".join(precision for precision in PRECISIONS if precision in precisions),
    }
