"""The views of a batch: the images, their equalised form and their projections, matched and shifted."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dtape_cli.diffusion.equalising import equalise
from dtape_cli.diffusion.reference import Reference
from dtape_cli.diffusion.spectrum import matched, mean_levels, spectrum

OFFSETS = ((0, 0), (1, 1), (0, 1), (1, 0))  # each view meets the network's strides differently


class Views(nn.Module):
    levels: Tensor  # the stream's mean spectrum, in each view
    typical_bands: Tensor
    typical_levels: Tensor | None

    def __init__(
        self, reference: Reference, size: int, projections: int, equalised: bool, matching: bool, shift: bool
    ) -> None:
        super().__init__()
        self.equalised, self.shift = equalised, shift
        self.most = 1 + equalised + projections
        self.register_buffer("levels", torch.zeros(self.most, 3, size, size))
        self.register_buffer("typical_bands", reference.bands_at(size), persistent=False)
        self.register_buffer("typical_levels", reference.spectrum_at(size) if matching else None, persistent=False)

    def name(self, number: int) -> str:
        return "equalising" if number == 1 and self.equalised else "projection"

    def most_restored(self, views: list[Tensor]) -> int:
        """The number of the first projection, where there is one."""
        return min(1 + self.equalised, len(views) - 1)

    def plain(self, x: Tensor, projections: Sequence[Tensor]) -> list[Tensor]:
        return [x, equalise(x, self.typical_bands), *projections] if self.equalised else [x, *projections]

    def can_match(self, views: list[Tensor]) -> bool:
        return self.typical_levels is not None and len(views) > 1

    def match(self, views: list[Tensor], fit: bool) -> list[Tensor]:
        """All but the original move to the typical spectrum."""
        assert self.typical_levels is not None
        result = views[:1]
        for number, view in enumerate(views[1:], 1):
            spectra = spectrum(view)
            if fit:
                self.levels[number] = mean_levels(spectra)
            result.append(matched(spectra, self.levels[number], self.typical_levels))
        return result

    def shifted(self, view: Tensor, number: int) -> Tensor:
        down, right = OFFSETS[number % len(OFFSETS)] if self.shift else OFFSETS[0]
        return F.pad(view, (0, right, 0, down), mode="reflect")[..., down:, right:]
