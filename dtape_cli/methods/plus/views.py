"""The views of a batch: the images, their equalised form and their projections; shrunk, matched and shifted."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dtape_cli.classifiers.classifier import SMALLER, SMALLEST, Classifier
from dtape_cli.diffusion.equalising import equalise
from dtape_cli.diffusion.reference import Reference
from dtape_cli.diffusion.spectrum import matched, mean_levels, spectrum

OFFSETS = ((0, 0), (1, 1), (0, 1), (1, 0))  # each view meets the network's strides differently
LARGEST_SMALL = 96  # pixels a side


class Form(NamedTuple):
    scale: float = 1.0
    is_matched: bool = True


# Of the image, the equalised image, the first projection and any further ones.
SMALL_FORMS = (Form(is_matched=False), Form(), Form(), Form())
LARGE_FORMS = (Form(is_matched=False), Form(SMALLER), Form(is_matched=False), Form(SMALLEST))


def is_large(model: Classifier) -> bool:
    return model.size > LARGEST_SMALL


class Matcher(nn.Module):
    """Moves one view of the stream to the domain's spectrum."""

    levels: Tensor  # the stream's own
    typical: Tensor

    def __init__(self, typical: Tensor) -> None:
        super().__init__()
        self.register_buffer("levels", torch.zeros_like(typical))
        self.register_buffer("typical", typical, persistent=False)

    def forward(self, view: Tensor, fit: bool) -> Tensor:
        spectra = spectrum(view)
        if fit:
            self.levels.copy_(mean_levels(spectra))
        return matched(spectra, self.levels, self.typical)


class Views(nn.Module):
    typical_bands: Tensor

    def __init__(
        self, model: Classifier, reference: Reference, projections: int, equalised: bool, matching: bool, shift: bool
    ) -> None:
        super().__init__()
        self.equalised, self.shift = equalised, shift
        self.most = 1 + equalised + projections
        self.register_buffer("typical_bands", reference.bands_at(model.size), persistent=False)
        of_image, of_equalised, of_first, of_further = LARGE_FORMS if is_large(model) else SMALL_FORMS
        forms = [of_image, *[of_equalised] * equalised, of_first, *[of_further] * projections][: self.most]
        self.sides = [round(model.size * form.scale) if model.takes_smaller_images else model.size for form in forms]
        self.matchers = nn.ModuleDict()
        for number, (form, side) in enumerate(zip(forms, self.sides, strict=True)):
            typical = reference.spectrum_at(side)
            if matching and form.is_matched and typical is not None:
                self.matchers[str(number)] = Matcher(typical)

    def name(self, number: int) -> str:
        return "equalising" if number == 1 and self.equalised else "projection"

    def most_restored(self, views: list[Tensor]) -> int:
        """The number of the first projection, where there is one."""
        return min(1 + self.equalised, len(views) - 1)

    def unshrunk(self, x: Tensor, projections: Sequence[Tensor]) -> list[Tensor]:
        return [x, equalise(x, self.typical_bands), *projections] if self.equalised else [x, *projections]

    def shrunk(self, views: list[Tensor]) -> list[Tensor]:
        """That is cheaper to look at, and leaves less of any noise or blur."""
        return [
            view if side == view.shape[-1] else F.interpolate(view, side, mode="bicubic", antialias=True).clamp(0, 1)
            for view, side in zip(views, self.sides, strict=False)
        ]

    def matchable(self, views: list[Tensor]) -> list[int]:
        """Their numbers, with the most restored first."""
        numbers = [number for number in range(len(views)) if str(number) in self.matchers]
        return sorted(numbers, key=lambda number: number < self.most_restored(views))

    def match(self, views: list[Tensor], fit: bool) -> list[Tensor]:
        result = list(views)
        for number in self.matchable(views):
            result[number] = cast(Matcher, self.matchers[str(number)])(views[number], fit)
        return result

    def shifted(self, view: Tensor, number: int) -> Tensor:
        down, right = OFFSETS[number % len(OFFSETS)] if self.shift else OFFSETS[0]
        return F.pad(view, (0, right, 0, down), mode="reflect")[..., down:, right:]
