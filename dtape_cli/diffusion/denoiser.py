"""What samplers know of a diffusion model."""

from abc import ABC, abstractmethod

from torch import Tensor

from dtape_cli.diffusion.reference import Reference


class Denoiser(ABC):
    sigmas: Tensor  # the noise level of each timestep that it knows
    reference: Reference
    large_variance = False  # whether it was made to be sampled with DDPM's larger variance

    @abstractmethod
    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        """Estimate x₀ from x = x₀ + sigma · noise. Images are fp32 in [-1, 1], and each has its own sigma."""

    def zoom(self, side: int) -> int:
        """What the one-pass samplers multiply the low-pass factor by, at this side. Above 1, they look for grain."""
        return 1

    def timestep_for(self, sigma: Tensor) -> Tensor:
        return (self.sigmas - sigma.view(-1, 1)).abs().argmin(1)
