"""Pixels in, their projections out. torch is imported only when something is computed, which keeps warm runs quick."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from dtape_cli.datasets.pixels import Keys, Pixels
from dtape_cli.diffusion.models import Model, find_small_model, obtain_model
from dtape_cli.diffusion.settings import DDPM, Sampler
from dtape_cli.diffusion.small.folder import SmallModel
from dtape_cli.errors import UserError, is_out_of_memory
from dtape_cli.progress import log

if TYPE_CHECKING:
    import torch

    from dtape_cli.diffusion.backend import Backend
    from dtape_cli.diffusion.reference import Reference


@lru_cache(maxsize=3)
def _backend(model: Model, device: "torch.device", precision: str, engines: Path | None) -> "Backend":
    """Kept, so that a program that projects again and again loads its model once."""
    if isinstance(model, SmallModel):
        from dtape_cli.diffusion.small.backend import SmallBackend

        return SmallBackend(model, device, precision)
    from dtape_cli.diffusion.unet.backend import UNetBackend

    return UNetBackend(model, device, precision, engines)


@dataclass
class Projector:
    diffusion: str = DDPM
    seed: int = 0
    precision: str | None = None
    device: str = "auto"
    engines: Path | None = None  # where calibrations are kept
    batch_size: int | None = None
    compile: bool | None = None
    job_size: int | None = None  # the images in all; None for a stream, which is always worth a faster precision

    def __post_init__(self) -> None:
        self._largest_batch = 2**31
        self._backends: dict[Sampler, Backend] = {}

    @cached_property
    def small_model(self) -> SmallModel | None:
        return find_small_model(self.diffusion)

    @cached_property
    def model(self) -> Model:
        return self.small_model or obtain_model(self.diffusion)

    @property
    def reference(self) -> "Reference":
        """Known without the weights of a diffusers model."""
        from dtape_cli.diffusion.reference import sample_reference
        from dtape_cli.diffusion.small.backend import load_reference

        return load_reference(self.small_model) if self.small_model else sample_reference()

    def is_costly(self, sampler: Sampler) -> bool:
        """Whether a projection is worth the disk that it takes."""
        return sampler.passes > (1 if self.small_model else 0)

    def _make_backend(self, sampler: Sampler) -> "Backend":
        from dtape_cli.devices import choose_device
        from dtape_cli.diffusion.backend import Backend

        device = choose_device(self.device)
        if not sampler.passes:
            return Backend(device)
        if self.small_model:
            from dtape_cli.diffusion.small import backend

            return _backend(self.model, device, backend.choose_precision(self.precision, device), None)
        from dtape_cli.diffusion.unet.precision import choose_precision

        precision = choose_precision(self.precision, device, sampler, self.job_size)
        return _backend(self.model, device, precision, self.engines)

    def backend(self, sampler: Sampler) -> "Backend":
        if sampler not in self._backends:
            self._backends[sampler] = self._make_backend(sampler)
        return self._backends[sampler]

    def project(self, sampler: Sampler, pixels: Pixels, keys: Keys) -> Iterator[Pixels]:
        """The projections in order, a batch at a time. `keys` seed each image's noise."""
        backend = self.backend(sampler)
        batch_size = backend.batch_size(sampler, pixels.shape[1], self.batch_size)
        done = 0
        while done < len(pixels):
            count = min(batch_size, self._largest_batch)
            batch = slice(done, done + count)
            try:
                projected = backend.project(sampler, pixels[batch], keys[batch].tolist(), self.seed, count)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if count == 1:
                    raise UserError(
                        f"{backend.device} lacks the memory to project one image. Free some, or use another `device`."
                    ) from error
                self._largest_batch = count // 2
                log.info(f"Out of memory: going on with batches of {self._largest_batch}.")
                continue
            done += len(projected)
            yield projected
