"""A diffusion model made ready on a device. This base has no model, and serves the samplers that need none."""

import numpy as np
import torch

from dtape_cli.datasets.pixels import Pixels
from dtape_cli.devices import to_pixels, to_tensor, true_fp32
from dtape_cli.diffusion.denoiser import Denoiser
from dtape_cli.diffusion.noise import Noise
from dtape_cli.diffusion.samplers import FUNCTIONS
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.errors import UserError

PIXELS_A_BATCH = {"cpu": 2**17, "mps": 2**19, "cuda": 2**21}


class Backend:
    """Making one is cheap: it loads its model when that is first needed."""

    def __init__(self, device: torch.device, precision: str = "fp32") -> None:
        self.device, self.precision = device, precision

    def precision_for(self, sampler: Sampler) -> str:
        return self.precision

    def denoiser_for(self, sampler: Sampler) -> Denoiser | None:
        return None

    def seconds_an_image(self, sampler: Sampler, size: int) -> float:
        """Roughly."""
        return 0.0

    def batch_size(self, sampler: Sampler, size: int, asked: int | None) -> int:
        return asked or max(1, PIXELS_A_BATCH[self.device.type] // size**2)

    def pads_batches(self, sampler: Sampler) -> bool:
        """Whether a short batch must be filled up to the full shape."""
        return False

    def compile(self, sampler: Sampler, images: int, asked: bool | None) -> None:
        """Get ready for a job of this length."""

    @torch.no_grad()
    def project(self, sampler: Sampler, pixels: Pixels, keys: list[bytes], seed: int, full: int) -> Pixels:
        """One batch, of at most `full` images."""
        rows = np.arange(full if self.pads_batches(sampler) else len(pixels)) % len(pixels)
        x = to_tensor(pixels[rows], self.device) * 2 - 1
        noise = Noise([keys[row] for row in rows], seed, x)
        denoiser = self.denoiser_for(sampler)
        with true_fp32():
            projected = FUNCTIONS[sampler.name](denoiser, x, noise, sampler)
        if not projected.isfinite().all():
            raise UserError(
                f"The sampler {sampler.label} gave NaN or infinite values in {self.precision_for(sampler)}; that batch "
                "was not stored. Try `precision=fp32` or a smaller `guidance`, and check the diffusion model's weights."
            )
        return to_pixels(projected[: len(pixels)] / 2 + 0.5)
