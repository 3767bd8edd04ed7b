"""Which statistics BatchNorm layers use. Every other layer stays in eval mode, so dropout is always off."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

Moments = tuple[Tensor, Tensor]  # a mean and a variance for each channel

NORMALISATION_LAYERS = (_BatchNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
FEW_IMAGES = 32  # fewer than this give statistics too noisy to use alone
SOURCE_COUNTS_AS = 32  # images, when they are blended in


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


def use_batch_statistics(model: nn.Module, momentum: float = 0.0) -> None:
    """Normalise each batch by itself. With no momentum, the stored statistics stay those of the source."""
    for layer in batch_norms(model):
        layer.train().momentum = momentum


def normalisation_parameters(model: nn.Module) -> list[nn.Parameter]:
    layers = [layer for layer in model.modules() if isinstance(layer, NORMALISATION_LAYERS)]
    return [parameter for layer in layers for parameter in layer.parameters(recurse=False)]


def source_share(images: int) -> float:
    return SOURCE_COUNTS_AS / (SOURCE_COUNTS_AS + images) if images < FEW_IMAGES else 0.0


def moments(x: Tensor) -> Moments:
    """Each channel's mean and biased variance, in fp32."""
    unused = torch.zeros(2, x.shape[1], device=x.device)  # stored statistics in fp32 make it answer in fp32
    return torch.batch_norm_update_stats(x.detach(), unused[0], unused[1], 0.0)


def blend(batch: Moments, stored: Moments, share: float) -> Moments:
    """The mean and variance of a mixture in which the stored statistics have this share."""
    between = share * (1 - share) * (batch[0] - stored[0]) ** 2
    return batch[0].lerp(stored[0], share), batch[1].lerp(stored[1], share) + between


class _StatisticsMode(TorchFunctionMode):
    """Inside this block, `choose` picks the statistics of every batch norm, whichever module calls it."""

    def choose(self, x: Tensor, stored: Moments, training: bool) -> Moments | None:
        """None leaves the call as it is."""
        raise NotImplementedError

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is F.batch_norm
            and args[1] is not None
            and (chosen := self.choose(args[0], args[1:], kwargs["training"]))
        ):
            args, kwargs = (args[0], *chosen), kwargs | {"training": False}
        return func(*args, **(kwargs or {}))


class BlendWithSource(_StatisticsMode):
    """Layers that use batch statistics mix the stored ones in."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def choose(self, x: Tensor, stored: Moments, training: bool) -> Moments | None:
        if training and x.numel() == x.shape[1]:  # one value a channel has no spread
            return stored
        return blend(moments(x), stored, self.share) if training and self.share else None


class BlendRecent(_StatisticsMode):
    """For one forward pass: the batch updates `recent`, a layer at a time, and that is mixed with the stored ones."""

    def __init__(self, recent: list[Moments], batch_share: float, source_share: float) -> None:
        super().__init__()
        self.recent, self.batch_share, self.source_share = recent, batch_share, source_share
        self._layer = 0

    def choose(self, x: Tensor, stored: Moments, training: bool) -> Moments | None:
        layer, self._layer, now = self._layer, self._layer + 1, moments(x)
        if layer < len(self.recent) and self.batch_share < 1:
            now = blend(now, self.recent[layer], 1 - self.batch_share)
        self.recent[layer : layer + 1] = [now]
        return blend(now, stored, self.source_share)


@torch.no_grad()
def store_statistics(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Make the stored statistics those of these images, so that the model can run frozen on their like."""
    seen = 0
    for batch in batches:
        seen += len(batch)
        use_batch_statistics(model, momentum=len(batch) / seen * (1 - source_share(seen)))
        with BlendWithSource(0.0):
            model(batch)
    model.eval()
