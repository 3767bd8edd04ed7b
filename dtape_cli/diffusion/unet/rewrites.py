"""Rewrites of a diffusers UNet that give the same function with less work."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ChannelsLastAttention:
    """Self-attention that reads channels-last maps as tokens in place; diffusers' own transposes them four times."""

    def __call__(self, layer: Any, maps: Tensor, **_: Any) -> Tensor:
        count, channels, height, width = maps.shape
        tokens = layer.group_norm(maps).permute(0, 2, 3, 1).reshape(count, -1, channels)
        query, key, value = (
            linear(tokens).unflatten(2, (layer.heads, -1)).transpose(1, 2)
            for linear in (layer.to_q, layer.to_k, layer.to_v)
        )
        if maps.device.type == "cpu" and height * width <= 1024:  # flash attention only pays on larger maps there
            mixed = ((query * layer.scale) @ key.mT).softmax(3) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, scale=layer.scale)
        update = layer.to_out[0](mixed.transpose(1, 2).flatten(2)).view(count, height, width, channels)
        total: Tensor = maps + update.permute(0, 3, 1, 2)
        return total if layer.rescale_output_factor == 1 else total / layer.rescale_output_factor


class SubpixelUpsample(nn.Module):
    """Doubling each pixel and then a 3x3 convolution is four 2x2 convolutions of the small map: half the work."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        # An even output row sees small rows (i - 1, i), and an odd one (i, i + 1). Each line sums the taps on one.
        taps = torch.tensor([[[1.0, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])
        self.conv = nn.Conv2d(conv.in_channels, 4 * conv.out_channels, 2, padding=1, device="meta")
        self.conv.weight = nn.Parameter(torch.einsum("yar,xbc,oirc->yxoiab", taps, taps, conv.weight).flatten(0, 2))
        self.conv.bias = None if conv.bias is None else nn.Parameter(conv.bias.repeat(4))

    def forward(self, maps: Tensor, *_: Any, **__: Any) -> Tensor:
        count, _channels, height, width = maps.shape
        phases = self.conv(maps).permute(0, 2, 3, 1).unflatten(3, (2, 2, -1))
        large: Tensor = phases.new_empty(count, height, 2, width, 2, phases.shape[-1])
        for y in (0, 1):
            for x in (0, 1):
                large[:, :, y, :, x] = phases[:, y : y + height, x : x + width, y, x]
        return large.view(count, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)


@torch.no_grad()
def rewrite(unet: nn.Module) -> None:
    """Change the UNet in place. Layers of any other form are left as they are."""
    from diffusers.models.attention_processor import Attention
    from diffusers.models.upsampling import Upsample2D

    for path, layer in list(unet.named_modules()):
        if isinstance(layer, Attention) and layer.group_norm and layer.residual_connection and not layer.spatial_norm:
            layer.set_processor(ChannelsLastAttention())
        elif isinstance(layer, Upsample2D) and layer.use_conv and layer.name == "conv" and layer.interpolate:
            unet.set_submodule(path, SubpixelUpsample(layer.conv))
