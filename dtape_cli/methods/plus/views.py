"""The views of a batch: the images, their equalised form and their projections, matched and shifted."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.diffusion.equalising import equalise
from dtape_cli.methods.plus.spectrum import matched, mean_levels, spectrum

OFFSETS = ((0, 0), (1, 1), (0, 1), (1, 0))  # each view meets the network's strides differently


class Views(nn.Module):
    levels: Tensor  # the stream's mean spectrum, in each view

    def __init__(self, projections: int, equalised: bool, matching: bool, shift: bool) -> None:
        super().__init__()
        self.equalised, self.matching, self.shift = equalised, matching, shift
        self.most = 1 + equalised + projections
        self.register_buffer("levels", torch.zeros(self.most, 3, CIFAR_SIZE, CIFAR_SIZE))

    def name(self, number: int) -> str:
        return "equalising" if number == 1 and self.equalised else "projection"

    def most_restored(self, views: list[Tensor]) -> int:
        """The number of the first projection, where there is one."""
        return min(1 + self.equalised, len(views) - 1)

    def plain(self, x: Tensor, projections: Sequence[Tensor]) -> list[Tensor]:
        return [x, equalise(x), *projections] if self.equalised else [x, *projections]

    def can_match(self, views: list[Tensor]) -> bool:
        """The typical spectrum is known at one size."""
        return self.matching and len(views) > 1 and views[0].shape[-1] == CIFAR_SIZE

    def match(self, views: list[Tensor], fit: bool) -> list[Tensor]:
        """All but the original move to the typical spectrum."""
        result = views[:1]
        for number, view in enumerate(views[1:], 1):
            spectra = spectrum(view)
            if fit:
                self.levels[number] = mean_levels(spectra)
            result.append(matched(spectra, self.levels[number]))
        return result

    def shifted(self, view: Tensor, number: int) -> Tensor:
        down, right = OFFSETS[number % len(OFFSETS)] if self.shift else OFFSETS[0]
        return F.pad(view, (0, right, 0, down), mode="reflect")[..., down:, right:]
