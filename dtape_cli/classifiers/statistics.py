"""Which statistics BatchNorm layers use. Every other layer stays in eval mode, so dropout is always off."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

FEW_IMAGES = 32  # fewer than this give statistics too noisy to use alone
SOURCE_COUNTS_AS = 32  # images, when they are blended in
TOP_LAYERS = re.compile(r"\b(layer4|blocks\.(9|10|11))\.|^norm\.")


class Moments(NamedTuple):
    """For each channel."""

    mean: Tensor
    variance: Tensor


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Those with stored statistics. The others use the batch's, whatever dtape does."""
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.running_mean is not None]


def use_batch_statistics(model: nn.Module, momentum: float = 0.0) -> None:
    """Normalise each batch by itself. With no momentum, the stored statistics stay those of the source."""
    for layer in batch_norms(model):
        layer.training, layer.momentum = True, momentum


def normalisation_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Scales and shifts. Libraries' own normalisation layers share no base class, only the word in their names."""
    found: dict[nn.Parameter, None] = {}
    for layer in model.modules():
        is_named_so = any("Norm" in kind.__name__ for kind in type(layer).__mro__)
        if is_named_so and not isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
            found |= dict.fromkeys(layer.parameters(recurse=False))
    return list(found)


def lower_normalisation_parameters(net: nn.Module) -> list[nn.Parameter]:
    """Without those of a ResNet's last stage, or of a ViT's last three blocks and final norm, by timm's names."""
    names = {parameter: name for name, parameter in net.named_parameters()}
    every = normalisation_parameters(net)
    return [parameter for parameter in every if not TOP_LAYERS.search(names[parameter])] or every


def source_share(images: int) -> float:
    return SOURCE_COUNTS_AS / (SOURCE_COUNTS_AS + images) if images < FEW_IMAGES else 0.0


def stored_moments(layer: _BatchNorm) -> Moments:
    assert layer.running_mean is not None and layer.running_var is not None
    return Moments(layer.running_mean, layer.running_var)


def blend(batch: Moments, stored: Moments, share: float | Tensor) -> Moments:
    """The mean and variance of a mixture in which the stored statistics have this share."""
    between = share * (1 - share) * (batch.mean - stored.mean) ** 2
    return Moments(batch.mean.lerp(stored.mean, share), batch.variance.lerp(stored.variance, share) + between)


def divergence(one: Moments, other: Moments, eps: float = 1e-5) -> Tensor:
    """The symmetric KL divergence between Gaussians, for each channel."""
    ratio = (one.variance + eps) / (other.variance + eps)
    gap = (one.mean - other.mean) ** 2 * (1 / (one.variance + eps) + 1 / (other.variance + eps))
    divergences: Tensor = (ratio + 1 / ratio - 2 + gap) / 4
    return divergences


def channels_second(layer: _BatchNorm, x: Tensor) -> Tensor:
    """What a layer normalises, as (N, channels, ...). A few subclasses take their channels last."""
    is_subclass = type(layer).forward is not _BatchNorm.forward
    return x.movedim(-1, 1) if is_subclass and x.shape[1] != layer.num_features else x


def batch_moments(layer: _BatchNorm, x: Tensor) -> Moments:
    """In fp32."""
    x = channels_second(layer, x.detach())
    if x.device.type not in ("cpu", "cuda"):  # only those have the faster kernel
        variance, mean = torch.var_mean(x.float(), (0, *range(2, x.ndim)), correction=0)
        return Moments(mean, variance)
    unused = torch.zeros(2, layer.num_features, device=x.device)  # stored statistics in fp32 make it answer in fp32
    return Moments(*torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0))


def image_moments(layer: _BatchNorm, x: Tensor) -> Moments:
    """A row for each image."""
    values = channels_second(layer, x.detach()).unsqueeze(-1).flatten(2).float()
    mean = values.mean(2, keepdim=True)
    return Moments(mean.squeeze(2), (values - mean).square_().mean(2))


class Override:
    """A layer's hooks that let `choose` pick its statistics, one call at a time. None leaves a call as it is.

    They sit on the layer, so they also act when activation checkpointing runs it again.
    """

    def __init__(self, choose: Callable[[_BatchNorm, Tensor], Moments | None]) -> None:
        self.choose = choose
        self._own: tuple[Moments, bool] | None = None

    def attach(self, layer: _BatchNorm) -> list[Any]:
        return [
            layer.register_forward_pre_hook(self._swap),
            layer.register_forward_hook(self._restore, always_call=True),
        ]

    def _swap(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        if chosen := self.choose(layer, inputs[0]):
            self._own = stored_moments(layer), layer.training
            (layer.running_mean, layer.running_var), layer.training = chosen, False

    def _restore(self, layer: Any, *_: Any) -> None:
        if self._own is not None:
            (layer.running_mean, layer.running_var), layer.training = self._own
            self._own = None


@contextmanager
def overriding(layers: Iterable[_BatchNorm], choose: Callable[[_BatchNorm, Tensor], Moments | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in layers:
            for hook in Override(choose).attach(layer):
                stack.enter_context(hook)
        yield


@contextmanager
def blending_with_source(model: nn.Module, share: float, images: int) -> Iterator[None]:
    """Layers that use batch statistics mix the stored ones in."""

    def choose(layer: _BatchNorm, x: Tensor) -> Moments | None:
        if layer.training and images == 1 and x[0].numel() == layer.num_features:  # one value has no spread
            return stored_moments(layer)
        return blend(batch_moments(layer, x), stored_moments(layer), share) if layer.training and share else None

    with overriding(batch_norms(model), choose):
        yield


@torch.no_grad()
def store_statistics(model: nn.Module, batches: Iterable[Tensor], share: float = 0.0) -> None:
    """Store the statistics of these images, mixed with a share of the old ones, to run frozen on their like."""
    found: dict[_BatchNorm, Moments] = {}
    seen, weight = 0, 1.0

    def choose(layer: _BatchNorm, x: Tensor) -> Moments:
        now = batch_moments(layer, x)
        found[layer] = blend(now, found.get(layer, now), 1 - weight)
        return blend(now, stored_moments(layer), max(share, source_share(len(x))))

    model.eval()
    with overriding(batch_norms(model), choose):
        for batch in batches:
            seen += len(batch)
            weight = len(batch) / seen
            model(batch)
    for layer, moments in found.items():
        layer.running_mean, layer.running_var = blend(moments, stored_moments(layer), max(share, source_share(seen)))
        if layer.num_batches_tracked is not None:  # it counted the old statistics' batches
            layer.num_batches_tracked.zero_()
