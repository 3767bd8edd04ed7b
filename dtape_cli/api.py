"""The Python API: wrap a model and call it on batches; project a tensor; train. docs/python.md has examples."""

from pathlib import Path
from typing import Any

from torch import Tensor

from dtape_cli.adapter.adapter import Adapter
from dtape_cli.adapter.images import require_images
from dtape_cli.cache.projections import projections_for
from dtape_cli.datasets.arrays import ArraySource
from dtape_cli.datasets.base import Source
from dtape_cli.datasets.opening import open_source
from dtape_cli.devices import choose_device, default_modes, to_pixels, to_tensor
from dtape_cli.diffusion.settings import make_sampler
from dtape_cli.diffusion.small import training
from dtape_cli.errors import UserError
from dtape_cli.files import require_apart, sole_writer

__all__ = ["Adapter", "UserError", "project", "train"]


@default_modes()
def project(
    images: Tensor,
    sampler: str = "fast",
    *,
    diffusion: str | Path | None = None,
    projection_seed: int = 0,
    precision: str = "auto",
    device: str = "auto",
    workdir: str | Path | None = None,
    **settings: Any,
) -> Tensor:
    """Project float RGB in [0, 1], NCHW. `settings` are the sampler's. With a `workdir`, this uses its cache."""
    require_images(images)
    projections = projections_for(images.shape[-1], diffusion, projection_seed, precision, device, workdir)
    projections.projector.job_size = len(images)
    projections.stores_all = True
    with projections:
        projected = projections.of(make_sampler(sampler, **settings), to_pixels(images))
    return to_tensor(projected, images.device)


@default_modes()
def train(
    images: str | Path | Tensor,
    folder: str | Path,
    *,
    minutes: float = 10,
    size: int | None = None,
    seed: int = 0,
    device: str = "auto",
    bit_depth: int | None = None,
    force: bool = False,
) -> training.Trained:
    """Train a small diffusion model on clean images: a path, or float RGB in [0, 1], NCHW."""
    folder = Path(folder).expanduser()
    source: Source
    if isinstance(images, Tensor):
        require_images(images)
        pixels = to_pixels(images)
        source = ArraySource("the tensor", lambda: pixels)
    else:
        require_apart(folder, Path(images).expanduser())
        source = open_source(images, with_labels=False, bit_depth=bit_depth)
    with sole_writer(folder):
        return training.train(source, folder, minutes, size, seed, choose_device(device), force)
