"""Running a sampler over many images: the batch size, the cost, and running out of memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.datasets.pixels import Pixels
from dtape_cli.devices import to_pixels, to_tensor, true_fp32
from dtape_cli.diffusion.checkpoint import DiffusionCheckpoint
from dtape_cli.diffusion.noise import Noise
from dtape_cli.diffusion.precision import prepare, suits
from dtape_cli.diffusion.samplers import FUNCTIONS
from dtape_cli.diffusion.settings import Fast, Sampler
from dtape_cli.errors import UserError, is_out_of_memory
from dtape_cli.progress import log

# Rough costs of one 32-pixel image, for the estimate before a job and for the first batch size.
CORE_SECONDS_A_PASS = {"fp32": 0.08, "fp16": 0.08, "bf16": 0.035, "int8": 0.03}
SECONDS_A_PASS = {"cuda": 0.0003, "mps": 0.006}
GRADIENT_COST = 2.3
BYTES_AN_IMAGE, BYTES_AN_IMAGE_WITH_GRADIENT = 8e6, 64e6
WORTH_COMPILING_FROM = 1_000_000  # passes on a GPU; torch.compile takes a minute or two


def estimate_seconds(sampler: Sampler, images: int, size: int, device: torch.device, precision: str) -> float:
    one = SECONDS_A_PASS.get(device.type) or CORE_SECONDS_A_PASS[precision] / min(16, torch.get_num_threads())
    return images * sampler.passes * one * (size / CIFAR_SIZE) ** 2 * (GRADIENT_COST if sampler.needs_gradient else 1)


def default_batch_size(sampler: Sampler, size: int, device: torch.device) -> int:
    if device.type == "cuda":
        each = (BYTES_AN_IMAGE_WITH_GRADIENT if sampler.needs_gradient else BYTES_AN_IMAGE) * (size / CIFAR_SIZE) ** 2
        return max(
            1, min(256 if sampler.needs_gradient else 1024, int(0.7 * torch.cuda.mem_get_info(device)[0] / each))
        )
    count = 64 if device.type == "mps" else 4 if sampler.needs_gradient else 16  # a CPU is fastest within its cache
    return max(1, count * CIFAR_SIZE**2 // size**2)


class Engine:
    """A denoiser made ready on a device. Without a checkpoint it serves the samplers that need none."""

    def __init__(
        self, checkpoint: DiffusionCheckpoint | None, device: torch.device, precision: str, engines: Path | None
    ) -> None:
        self.device, self._checkpoint = device, checkpoint
        with true_fp32():
            self._denoisers = prepare(checkpoint, device, precision, engines) if checkpoint else {}
        self._coarsest = precision if precision in self._denoisers else "fp32"
        self._precisions: dict[Sampler, str] = {Fast(): self._coarsest}  # `prepare` has tried that one
        self._compiled = False
        self._largest_batch = 2**31

    def precision_for(self, sampler: Sampler) -> str:
        """The reduced precision, where a trial shows that it suits this sampler."""
        if self._checkpoint is None or self._coarsest == "fp32":
            return "fp32"
        if sampler not in self._precisions:
            with true_fp32():
                fits = suits(self._denoisers[self._coarsest], self._denoisers["fp32"], sampler, self._checkpoint.size)
            if not fits:
                log.info(f"In {self._coarsest} the sampler {sampler.label} strays from fp32: using fp32.")
            self._precisions[sampler] = self._coarsest if fits else "fp32"
        return self._precisions[sampler]

    def compile(self) -> None:
        if self._denoisers and not self._compiled:
            log.info("Compiling the UNet.")
            for denoiser in self._denoisers.values():
                denoiser.network = torch.compile(denoiser.network, dynamic=False)
            self._compiled = True

    @torch.no_grad()
    def _project_batch(self, sampler: Sampler, pixels: Pixels, keys: list[bytes], seed: int, padded: int) -> Pixels:
        rows = np.arange(max(len(pixels), padded)) % len(pixels)
        x = to_tensor(pixels[rows], self.device) * 2 - 1
        noise = Noise([keys[row] for row in rows], seed, x)
        precision = self.precision_for(sampler)
        with true_fp32():
            projected = FUNCTIONS[sampler.name](self._denoisers.get(precision), x, noise, sampler)
        if not projected.isfinite().all():
            raise UserError(
                f"The sampler {sampler.label} gave NaN or infinite values in {precision}; that batch was not "
                "stored. Try --precision fp32 or a smaller --guidance, and check the diffusion model's weights."
            )
        return to_pixels(projected[: len(pixels)] / 2 + 0.5)

    def project(
        self, sampler: Sampler, pixels: Pixels, keys: list[bytes], seed: int, batch_size: int | None = None
    ) -> Iterator[Pixels]:
        """The projections in order, a batch at a time."""
        # Coarse precisions round differently for each batch shape, so they always get the same one.
        is_coarse = self.precision_for(sampler) in ("int8", "bf16")
        is_coarse &= self.device.type == "cpu" and not sampler.needs_gradient
        if batch_size is None or is_coarse:
            batch_size = default_batch_size(sampler, pixels.shape[1], self.device)
        done = 0
        while done < len(pixels):
            count = min(batch_size, self._largest_batch)
            batch = slice(done, done + count)
            try:
                padded = count if is_coarse or self._compiled else 0
                projected = self._project_batch(sampler, pixels[batch], keys[batch], seed, padded)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if count == 1:
                    raise UserError(
                        f"{self.device} lacks the memory to project one image. Free some, or use another --device."
                    ) from error
                self._largest_batch = count // 2
                log.info(f"Out of memory: going on with batches of {self._largest_batch}.")
                continue
            done += len(projected)
            yield projected
