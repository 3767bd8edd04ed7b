"""What clean pictures of a domain are like: the statistics that equalising and matching pull images toward."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli import assets
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.datasets.pixels import Pixels
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.equalising import BANDS, band_levels, stretch
from dtape_cli.diffusion.lowpass import resized
from dtape_cli.diffusion.spectrum import mean_levels, spectrum

SAMPLE_BANDS = (0.8, 1.08, 1.15, 1.11, 0.95, 0.52, -0.11)  # rounded, and part of what cached projections rest on
SMALLEST = 16
MOST_IMAGES, IMAGES_AT_ONCE = 1000, 50
NEAR = 1.5  # a spectrum serves sizes within this factor of its own


@dataclass(frozen=True)
class Reference:
    """Both are by the side of the pictures, since a shrunken picture has another spectrum."""

    bands: dict[int, Tensor]
    spectra: dict[int, Tensor]

    def _nearest(self, side: int) -> int:
        return min(self.bands, key=lambda known: abs(math.log(known / side)))

    def bands_at(self, side: int) -> Tensor:
        return self.bands[self._nearest(side)]

    def spectrum_at(self, side: int) -> Tensor | None:
        nearest = self._nearest(side)
        if not 1 / NEAR <= side / nearest <= NEAR:
            return None
        return F.interpolate(self.spectra[nearest][None], side, mode="bilinear", align_corners=True)[0]

    def tensors(self) -> dict[str, Tensor]:
        bands = {f"bands.{side}": levels for side, levels in self.bands.items()}
        return bands | {f"spectra.{side}": levels for side, levels in self.spectra.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Reference":
        sides = [int(name.removeprefix("bands.")) for name in tensors if name.startswith("bands.")]
        bands = {side: tensors[f"bands.{side}"].float() for side in sides}
        spectra = {side: tensors[f"spectra.{side}"].float() for side in sides}
        shapes = [(bands[side].shape, spectra[side].shape) == ((len(BANDS),), (3, side, side)) for side in sides]
        if not shapes or not all(shapes):
            raise ValueError("its reference statistics are missing or misshapen")
        return cls(bands, spectra)


def measure_reference(pixels: Pixels) -> Reference:
    pixels = pixels[:MOST_IMAGES]
    size = pixels.shape[1]
    half_octaves = max(0, int(2 * math.log2(size / SMALLEST)))
    sides = [round(size / 2 ** (step / 2)) for step in range(half_octaves + 1)]
    bands = dict.fromkeys(sides, torch.zeros(()))
    spectra = dict(bands)
    for start in range(0, len(pixels), IMAGES_AT_ONCE):
        batch = to_tensor(pixels[start : start + IMAGES_AT_ONCE])
        share = len(batch) / len(pixels)
        for side in sides:
            x = resized(batch, side)
            bands[side] = bands[side] + share * band_levels(stretch(x)).mean(0)
            spectra[side] = spectra[side] + share * mean_levels(spectrum(x))
    return Reference(bands, spectra)


@cache
def sample_reference() -> Reference:
    """Of the images that were drawn from the DDPM. It stands in for diffusers models, which state none."""
    with np.load(assets.SAMPLE) as archive:
        levels = mean_levels(spectrum(to_tensor(archive["images"])))
        return Reference({CIFAR_SIZE: torch.tensor(SAMPLE_BANDS)}, {CIFAR_SIZE: levels})
