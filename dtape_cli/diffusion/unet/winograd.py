"""3x3 convolutions with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

oneDNN has no such kernel for processors with only AVX2, where arithmetic is what limits a UNet in fp32.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TILE, PATCH = 4, 6  # the side of an output tile, and of the inputs that it sees
LEAST_CHANNELS, LEAST_SIDE = 128, 8  # below these, the transforms cost more than they save
VALUES_A_THREAD = 2**15  # tiles times channels, so that one block stays in the cache

# The paper's Bᵀ, G and Aᵀ, for one axis.
_INPUT = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = torch.tensor([[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
INPUT, KERNEL, OUTPUT = (torch.kron(matrix, matrix) for matrix in (_INPUT, _KERNEL, _OUTPUT))


def transform(weight: Tensor) -> Tensor:
    """A matrix of (inputs, outputs) for each place in a patch."""
    return torch.einsum("pk,oik->pio", KERNEL, weight.flatten(2)).contiguous()


def _convolve_block(patches: Tensor, kernels: Tensor) -> Tensor:
    transformed = INPUT @ patches.reshape(PATCH**2, -1)
    products = transformed.view(PATCH**2, -1, patches.shape[-1]) @ kernels
    tiles = OUTPUT @ products.flatten(1)
    return tiles.view(TILE, TILE, *patches.shape[2:5], -1)


def convolve(maps: Tensor, kernels: Tensor) -> Tensor:
    """With a padding of one. The result is channels-last."""
    count, _, height, width = maps.shape
    padded = F.pad(maps.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    result = maps.new_empty(count, height, width, kernels.shape[2])
    # Both are (row in it, column in it, image, its row, its column, channel).
    patches = padded.unfold(1, PATCH, TILE).unfold(2, PATCH, TILE).permute(4, 5, 0, 1, 2, 3)
    tiles = result.unfold(1, TILE, TILE).unfold(2, TILE, TILE).permute(4, 5, 0, 1, 2, 3)

    values_a_row = width // TILE * max(kernels.shape[1:])
    rows = max(1, VALUES_A_THREAD * torch.get_num_threads() // values_a_row)
    images = max(1, rows // (height // TILE))
    for image in range(0, count, images):
        for row in range(0, height // TILE, rows):
            block = (..., slice(image, image + images), slice(row, row + rows), slice(None), slice(None))
            tiles[block] = _convolve_block(patches[block], kernels)
    return result.permute(0, 3, 1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, layer: "WinogradConv") -> Tensor:
        context.layer = layer
        result = convolve(maps, layer.kernels)
        return result if layer.conv.bias is None else result.add_(layer.conv.bias.view(-1, 1, 1))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return convolve(gradient, context.layer.backward_kernels), None


class WinogradConv(nn.Module):
    """For frozen weights. Their transforms take four times the memory, so each is made only when it is needed."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    @cached_property
    def kernels(self) -> Tensor:
        return transform(self.conv.weight)

    @cached_property
    def backward_kernels(self) -> Tensor:
        return transform(self.conv.weight.transpose(0, 1).flip(2, 3))

    def forward(self, maps: Tensor) -> Tensor:
        fits = all(side >= LEAST_SIDE and side % TILE == 0 for side in maps.shape[2:])
        is_used = fits and not torch.compiler.is_compiling()
        result: Tensor = _Convolution.apply(maps, self) if is_used else self.conv(maps)
        return result


def _suits(layer: nn.Conv2d) -> bool:
    form = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    is_wide = min(layer.in_channels, layer.out_channels) >= LEAST_CHANNELS
    return is_wide and form == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")


def use_winograd(network: nn.Module) -> None:
    """Change a frozen fp32 network on the CPU in place."""
    for path, layer in list(network.named_modules()):
        if type(layer) is nn.Conv2d and _suits(layer):
            network.set_submodule(path, WinogradConv(layer))
