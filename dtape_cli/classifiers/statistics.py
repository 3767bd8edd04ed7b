"""Which statistics BatchNorm layers use. Every other layer stays in eval mode, so dropout is always off."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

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


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, in fp32."""
    unused = torch.zeros(2, x.shape[1], device=x.device)  # stored statistics in fp32 make it answer in fp32
    return torch.batch_norm_update_stats(x.detach(), unused[0], unused[1], 0.0)


def blend(batch: tuple[Tensor, Tensor], stored: tuple[Tensor, Tensor], share: float) -> tuple[Tensor, Tensor]:
    """The mean and variance of a mixture in which the stored statistics have this share."""
    between = share * (1 - share) * (batch[0] - stored[0]) ** 2
    return batch[0].lerp(stored[0], share), batch[1].lerp(stored[1], share) + between


class BlendWithSource(TorchFunctionMode):
    """Inside this block, batch statistics are mixed with the stored ones, whichever module asks for them."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(self, x: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any) -> Tensor:
        has_no_spread = x.numel() == x.shape[1]
        if not options["training"] or mean is None or variance is None or not (self.share or has_no_spread):
            return F.batch_norm(x, mean, variance, **options)
        mean, variance = blend(moments(x), (mean, variance), 1.0 if has_no_spread else self.share)
        options["training"] = False
        return F.batch_norm(x, mean, variance, **options)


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
