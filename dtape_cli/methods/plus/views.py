"""The views of a batch: the images, their equalised form and their projections; shrunk, matched and shifted."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dtape_cli.classifiers.classifier import SMALLER, Classifier
from dtape_cli.diffusion.equalising import equalise
from dtape_cli.diffusion.lowpass import resized
from dtape_cli.diffusion.reference import Reference
from dtape_cli.diffusion.settings import LARGEST_THUMBNAIL
from dtape_cli.diffusion.spectrum import matched, mean_levels, spectrum

OFFSETS = ((0, 0), (1, 1), (0, 1), (1, 0))  # each view meets the network's strides differently


class Form(NamedTuple):
    scale: float = 1.0  # a shrunken view is cheaper to look at, and has less of any noise or blur
    is_matched: bool = True


# Of the image, the equalised image and each projection.
SMALL_FORMS = (Form(is_matched=False), Form(), Form())
LARGE_FORMS = (Form(is_matched=False), Form(), Form(SMALLER, is_matched=False))


def is_large(model: Classifier) -> bool:
    return model.size > LARGEST_THUMBNAIL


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
    """Each has a number, and is made only when it is asked for. The first is the image itself."""

    typical_bands: Tensor

    def __init__(
        self, model: Classifier, reference: Reference, projections: int, equalised: bool, matching: bool, shift: bool
    ) -> None:
        super().__init__()
        self.is_large, self.shift = is_large(model), shift
        self.first_projection = 1 + equalised
        self.most = self.first_projection + projections
        self.register_buffer("typical_bands", reference.bands_at(model.size), persistent=False)
        of_image, of_equalised, of_projection = LARGE_FORMS if self.is_large else SMALL_FORMS
        forms = [of_image, of_equalised] if equalised else [of_image]
        forms += [of_projection] * projections
        self.sides = [round(model.size * form.scale) if model.takes_smaller_images else model.size for form in forms]
        self.matchers = nn.ModuleDict()
        for number, (form, side) in enumerate(zip(forms, self.sides, strict=True)):
            typical = reference.spectrum_at(side)
            if matching and form.is_matched and typical is not None:
                self.matchers[str(number)] = Matcher(typical)

    def name(self, number: int) -> str:
        return "equalising" if number < self.first_projection else "projection"

    def numbers(self, projections: Sequence[Tensor]) -> range:
        return range(min(self.most, self.first_projection + len(projections)))

    def most_restored(self, projections: Sequence[Tensor]) -> int:
        """The number of the first projection, where there is one."""
        return min(self.first_projection, self.numbers(projections)[-1])

    def matchable(self, projections: Sequence[Tensor]) -> list[int]:
        """Their numbers, with the most restored first."""
        numbers = [number for number in self.numbers(projections) if str(number) in self.matchers]
        return sorted(numbers, key=lambda number: number < self.most_restored(projections))

    def unshrunk(self, number: int, x: Tensor, projections: Sequence[Tensor]) -> Tensor:
        if number >= self.first_projection:
            return projections[number - self.first_projection]
        return equalise(x, self.typical_bands) if number else x

    def forward(self, number: int, x: Tensor, projections: Sequence[Tensor], matching: bool, fit: bool) -> Tensor:
        is_matched = matching and str(number) in self.matchers
        # A large image has the detail for matching to do all that equalising would, and better.
        view = x if is_matched and self.is_large else self.unshrunk(number, x, projections)
        if view.shape[-1] != self.sides[number]:
            view = resized(view, self.sides[number])
        if is_matched:
            view = cast(Matcher, self.matchers[str(number)])(view, fit)
        return view

    def shifted(self, view: Tensor, number: int) -> Tensor:
        if not self.shift:
            return view
        down, right = OFFSETS[number % len(OFFSETS)]
        return F.pad(view, (0, right, 0, down), mode="reflect")[..., down:, right:]
