"""The parts of a record that describe the data and its projections, by content."""

from collections.abc import Sequence

from dtape_cli.cache.projections import Projections
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.dataset import UNREADABLE, Dataset
from dtape_cli.datasets.pixels import Rows, images_digest
from dtape_cli.diffusion.settings import PRECISIONS, Sampler
from dtape_cli.experiment.records import Record


def data_digest(dataset: Dataset, shifts: Sequence[Shift], labels: Rows | None) -> str:
    return images_digest(map(dataset.keys, dict.fromkeys(shifts)), labels)


def precisions_used(
    dataset: Dataset, shifts: Sequence[Shift], samplers: Sequence[Sampler], projections: Projections
) -> str:
    """Those of the cached projections, and the projector's for any others."""
    used: set[str] = set()
    for sampler in samplers:
        index = projections.store(sampler).index
        for shift in dict.fromkeys(shifts):
            keys = dataset.keys(shift)
            keys = keys[keys != UNREADABLE]
            used |= index.precisions(keys)
            if not index.holds(keys).all():
                used.add(projections.projector.backend(sampler).precision_for(sampler))
    return "+".join(precision for precision in PRECISIONS if precision in used)


def describe_projection(samplers: Sequence[Sampler], projections: Projections, precision: str | None) -> Record | None:
    if not samplers:
        return None
    uses_denoiser = any(sampler.passes for sampler in samplers)
    return {
        "label": " + ".join(sampler.label for sampler in samplers),
        "samplers": [sampler.describe() for sampler in samplers],
        "diffusion": projections.projector.diffusion if uses_denoiser else None,
        "denoiser": projections.identity.digest if uses_denoiser else None,
        "seed": projections.projector.seed if uses_denoiser else 0,
        "precision": precision,
    }
