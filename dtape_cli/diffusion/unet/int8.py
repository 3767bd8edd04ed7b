"""int8 for the UNet's residual and upsampling convolutions, on oneDNN's kernels.

They are nine tenths of its arithmetic. The other layers stay in floating point: quantising them ruins the projection.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from dtape_cli.devices import cpu_has
from dtape_cli.diffusion.unet.rewrites import SubpixelUpsample

HEADROOM = 1.25  # for activations beyond those seen in calibration
# Without VNNI, pairs of products are summed in 16 bits, which full weights would overflow.
LARGEST_WEIGHT = 127 if cpu_has("avx512_vnni") else 63


def _quantised_convolutions(unet: nn.Module) -> dict[str, nn.Conv2d]:
    found: dict[str, nn.Conv2d] = {}
    for path, block in unet.named_modules():
        if isinstance(block, ResnetBlock2D):
            found |= {f"{path}.conv1": block.conv1, f"{path}.conv2": block.conv2}
        elif isinstance(block, SubpixelUpsample):
            found[f"{path}.conv"] = block.conv
    return found


@contextmanager
def recording_ranges(unet: nn.Module) -> Iterator[dict[str, Tensor]]:
    """While the UNet runs, collect the least and the greatest input of each channel of each convolution."""
    ranges: dict[str, Tensor] = {}

    def recorder(name: str) -> Any:
        def record(_: nn.Module, inputs: tuple[Tensor]) -> None:
            low, high = inputs[0].amin((0, 2, 3)), inputs[0].amax((0, 2, 3))
            seen = ranges.get(name, torch.zeros(2, len(low)))
            ranges[name] = torch.stack([seen[0].minimum(low), seen[1].maximum(high)])

        return record

    hooks = [conv.register_forward_pre_hook(recorder(name)) for name, conv in _quantised_convolutions(unet).items()]
    try:
        yield ranges
    finally:
        for hook in hooks:
            hook.remove()


class Int8Conv(nn.Module):
    """A convolution with stride 1 and padding 1. Its scales are fixed, so an image's batch does not affect it."""

    gain: Tensor
    offset: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None, seen: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        # Share each channel's range between its activations and its weights (SmoothQuant, Xiao et al., 2023).
        balance = (seen.abs().amax(0).clamp_min(1e-3) / weight.abs().amax((0, 2, 3)).clamp_min(1e-6)).sqrt()
        low, high = HEADROOM * float((seen[0] / balance).min()), HEADROOM * float((seen[1] / balance).max())
        self.step = max(high - low, 1e-12) / 255
        self.zero = round(-low / self.step)
        self.gain = (1 / (balance * self.step)).view(-1, 1, 1).to(dtype)
        self.offset = torch.tensor(self.zero + 0.5, dtype=dtype)  # the cast to uint8 truncates

        weight = weight / (self.gain.float() * self.step)
        self.weight_steps = weight.abs().amax((1, 2, 3)).clamp_min(1e-12) / LARGEST_WEIGHT
        self.weight_zeros = torch.zeros(len(weight), dtype=torch.long)
        whole = (weight / self.weight_steps.view(-1, 1, 1, 1)).round().to(torch.int8).contiguous()
        self.geometry = ([1, 1], [1, 1], [1, 1], 1)  # stride, padding, dilation, groups
        shape = [8, weight.shape[1], 16, 16]  # typical: oneDNN picks the weights' layout by it
        self.packed = torch.ops.onednn.qconv_prepack(
            whole, self.weight_steps, self.step, self.zero, *self.geometry, shape
        )
        self.bias = None if bias is None else bias.detach().clone()

    def forward(self, x: Tensor) -> Tensor:
        whole = torch.addcmul(self.offset, x, self.gain).clamp_(0, 255).short().byte()  # two casts are faster than one
        output: Tensor = torch.ops.onednn.qconv_pointwise(
            whole, self.step, self.zero, self.packed, self.weight_steps, self.weight_zeros, self.bias,
            *self.geometry, 1.0, 0, x.dtype, "none", [], "",
        )  # fmt: skip
        return output


class SmallMapGroupNorm(nn.Module):
    """On channels-last maps of under 1,024 pixels, torch's CPU kernel is ten times slower a value than on larger."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def _group_mean(self, x: Tensor) -> Tensor:
        by_group = x.mean((2, 3)).float().view(len(x), self.norm.num_groups, -1)
        return by_group.mean(2, keepdim=True).expand_as(by_group).reshape(len(x), -1, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        if not 64 <= x.shape[2] * x.shape[3] < 1024:
            return self.norm.forward(x)
        centred = x - self._group_mean(x).to(x.dtype)
        gain = (self._group_mean(centred * centred) + self.norm.eps).rsqrt() * self.norm.weight.view(-1, 1, 1)
        return torch.addcmul(self.norm.bias.view(-1, 1, 1), centred, gain.to(x.dtype), out=centred)


def quantise(unet: nn.Module, ranges: dict[str, Tensor], dtype: torch.dtype) -> None:
    """Change an fp32 UNet in place. `dtype` is that of the layers that stay in floating point."""
    for name, conv in _quantised_convolutions(unet).items():
        unet.set_submodule(name, Int8Conv(conv.weight, conv.bias, ranges[name], dtype))
    for name, layer in list(unet.named_modules()):
        if isinstance(layer, nn.GroupNorm):
            unet.set_submodule(name, SmallMapGroupNorm(layer))
    unet.to(dtype)
