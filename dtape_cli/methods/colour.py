"""torchvision's colour adjustments, on batches. An amount is a number, or a tensor with one for each image."""

from collections.abc import Callable

import torch
from torch import Tensor

Amount = Tensor | float


def grey(x: Tensor) -> Tensor:
    return (0.2989 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def brightness(x: Tensor, amount: Amount) -> Tensor:
    return (x * amount).clamp_(0, 1)


def contrast(x: Tensor, amount: Amount) -> Tensor:
    return (x * amount).add_(grey(x).mean((2, 3), keepdim=True) * (1 - amount)).clamp_(0, 1)


def saturation(x: Tensor, amount: Amount) -> Tensor:
    return (x * amount).add_(grey(x) * (1 - amount)).clamp_(0, 1)


def gamma(x: Tensor, amount: Amount) -> Tensor:
    return x.clamp(1e-8, 1).log_().mul_(amount).exp_()


def hue(x: Tensor, turn: Amount) -> Tensor:
    """Each channel is a trapezoid of the hue, between the pixel's least and greatest channel."""
    red, green, blue = x.split(1, 1)
    high = red.maximum(green).maximum(blue)
    chroma = high - red.minimum(green).minimum(blue)
    # Walking from red to cyan, one channel at a time crosses the chroma: the distance walked is the hue in sixths.
    walked = (green + blue - red - high).add_(chroma, alpha=2).div_(chroma.clamp_min(1e-12))
    sixths = walked.copysign_(green - blue).add_(6 * turn)
    channels = []
    for peak in (0, 2, -2):
        from_peak = 3 - (sixths - peak).abs_().sub_(3).abs_()  # the short way round the circle
        channels.append(high - chroma * from_peak.abs_().sub_(1).clamp_(0, 1))
    return torch.cat(channels, 1)


ADJUSTMENTS: dict[str, Callable[[Tensor, Amount], Tensor]] = {
    function.__name__: function for function in (brightness, contrast, saturation, hue, gamma)
}
