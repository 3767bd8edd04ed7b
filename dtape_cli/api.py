"""The Python API: project a tensor; wrap a model, call it on batches, reset it. docs/python.md has examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dtape_cli.cache.keys import image_keys
from dtape_cli.cache.projector import Projector
from dtape_cli.classifiers.classifier import Classifier, unwrap
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.inspection import inspect
from dtape_cli.classifiers.normalisation import require_normalisation
from dtape_cli.classifiers.preprocessing import Preprocessing, stated_by
from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.datasets.pixels import Pixels
from dtape_cli.devices import choose_device, to_pixels, to_tensor
from dtape_cli.diffusion.checkpoint import obtain_checkpoint
from dtape_cli.diffusion.engine import Engine
from dtape_cli.diffusion.precision import choose_precision
from dtape_cli.diffusion.settings import DEFAULT_DIFFUSION, Sampler, make_sampler, parse_precision
from dtape_cli.errors import UserError
from dtape_cli.experiment.health import Health
from dtape_cli.experiment.learner import Learner, uses_bf16
from dtape_cli.methods.base import Method
from dtape_cli.methods.registry import choose_method
from dtape_cli.workspace import Workspace

__all__ = ["Adapter", "UserError", "project"]


def _require_images(images: Tensor) -> None:
    is_batch = isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and len(images) > 0
    if not is_batch or images.shape[1] != 3 or images.shape[2] != images.shape[3]:
        raise UserError("Give the images as a float tensor of shape (N, 3, side, side).")
    if not (images.min() >= 0 and images.max() <= 1):
        raise UserError("The images have values outside [0, 1]. Give them without normalisation.")


@lru_cache(maxsize=3)
def _engine(diffusion: str | None, modified: int, device: torch.device, precision: str) -> Engine:
    """Kept between calls. `modified` is in the key so that a retrained model is loaded anew."""
    return Engine(obtain_checkpoint(diffusion) if diffusion else None, device, precision, None)


@dataclass
class _Projections:
    diffusion: str
    seed: int
    precision: str | None
    device: str
    workdir: str | Path | None
    is_stream: bool = False  # of unknown length, so worth a faster precision from its first image

    def __post_init__(self) -> None:
        self.precision = parse_precision(self.precision)

    @cached_property
    def _projector(self) -> Projector:
        workspace = Workspace.at(Path(self.workdir or ""))
        place = (workspace.projections, workspace.engines)
        return Projector(*place, self.diffusion, self.seed, self.precision, self.device, is_stream=self.is_stream)

    def _require_size(self, own: int, pixels: Pixels) -> None:
        if own != pixels.shape[1]:
            raise UserError(f"{self.diffusion} projects images of {own} pixels. Give `diffusion` a model of your size.")

    def _through_cache(self, pixels: Pixels, sampler: Sampler) -> Pixels:
        if sampler.passes:
            self._require_size(self._projector.identity.size, pixels)
        self._projector.ensure([sampler], lambda: [pixels])
        return self._projector.read(sampler, pixels)

    def _in_memory(self, pixels: Pixels, sampler: Sampler) -> Pixels:
        device, modified = choose_device(self.device), 0
        if sampler.passes:
            checkpoint = obtain_checkpoint(self.diffusion)
            self._require_size(checkpoint.size, pixels)
            modified = checkpoint.weights.stat().st_mtime_ns
        precision = choose_precision(self.precision, device, sampler, None if self.is_stream else len(pixels))
        engine = _engine(self.diffusion if sampler.passes else None, modified, device, precision)
        return np.concatenate(list(engine.project(sampler, pixels, image_keys(pixels).tolist(), self.seed)))

    def __call__(self, images: Tensor, sampler: Sampler) -> Tensor:
        projected = (self._through_cache if self.workdir else self._in_memory)(to_pixels(images), sampler)
        return to_tensor(projected, images.device)


def project(
    images: Tensor,
    sampler: str = "fast",
    *,
    diffusion: str | Path = DEFAULT_DIFFUSION,
    projection_seed: int = 0,
    precision: str = "auto",
    device: str = "auto",
    workdir: str | Path | None = None,
    **settings: Any,
) -> Tensor:
    """Project float RGB in [0, 1], NCHW. `settings` are the sampler's. With a `workdir`, this uses its cache."""
    _require_images(images)
    return _Projections(str(diffusion), projection_seed, precision, device, workdir)(
        images, make_sampler(sampler, **settings)
    )


class Adapter:
    """Adapts a copy of `model` to the batches that it is called on. `options` are the method's."""

    @torch.inference_mode(False)
    def __init__(
        self,
        model: nn.Module,
        method: str | type[Method] = "dtape-plus",
        *,
        size: int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        sampler: str | Sampler | None = None,
        diffusion: str | Path = DEFAULT_DIFFUSION,
        seed: int = 0,
        projection_seed: int = 0,
        precision: str = "auto",
        device: str = "auto",
        workdir: str | Path | None = None,
        **options: Any,
    ) -> None:
        choice, chosen_device = choose_method(method, options), choose_device(device)
        net = frozen_copy(unwrap(model)).float()
        given = {key: value for key, value in (("size", size), ("mean", mean), ("std", std)) if value is not None}
        is_wrapped = isinstance(net, Classifier)  # as `load_classifier` gives it, with its normalisation inside
        preprocessing = Preprocessing.of({"size": CIFAR_SIZE} | stated_by(net) | given)
        source = Classifier(net, preprocessing.mean, preprocessing.std).to(chosen_device)
        inspect(source, preprocessing.size)
        self._size, self._samplers = preprocessing.size, list(choice.kind.projections)
        self._is_normalisation_checked = is_wrapped or mean is not None or std is not None
        if sampler and not self._samplers:
            raise UserError(f"The method {choice.name} uses no projections. Leave out `sampler`.")
        if sampler:
            self._samplers = [make_sampler(sampler) if isinstance(sampler, str) else sampler]
        self._project = _Projections(str(diffusion), projection_seed, precision, device, workdir, is_stream=True)
        self._learner = Learner(source, choice, None, seed, uses_bf16("auto", choice, source))

    @torch.inference_mode(False)
    def __call__(self, images: Tensor) -> Tensor:
        """Logits for float RGB in [0, 1], NCHW. The method then learns from these images."""
        _require_images(images)
        if images.shape[2] != self._size:
            raise UserError(
                f"The images have {images.shape[2]} pixels a side. Resize them, or pass size={images.shape[2]}."
            )
        x = images.detach().to(self._learner.device, torch.float32, copy=True)
        if not self._is_normalisation_checked:
            require_normalisation(self._learner.source, x, naming="mean=[{mean}], std=[{std}]")
            self._is_normalisation_checked = True
        return self._learner(x, [self._project(x, sampler) for sampler in self._samplers]).to(images.device)

    @torch.inference_mode(False)
    def reset(self) -> None:
        """Forget all that was learned."""
        self._learner.health = Health(self._learner.source.classes)
        self._learner.batch_size = None
        self._learner.reset()

    @property
    def parts(self) -> dict[str, int]:
        """For how many images of the last batch `dtape-plus` used each of its parts."""
        return dict(self._learner.method.parts_in_use)

    @property
    def health(self) -> Health:
        """`agreement` with the frozen model in percent, `spread` of the predicted classes, and `collapsed`."""
        return self._learner.health
