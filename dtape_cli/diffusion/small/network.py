"""A fully convolutional UNet on patches. It has no normalisation layers, so neither size nor batch affects a pixel."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SIGMA_DATA = 0.5  # the spread of pictures in [-1, 1]
EMBEDDING = 64
FREQUENCIES = (0.25, 0.5, 1.0, 2.0)  # of log sigma


def _zeroed(conv: nn.Conv2d) -> nn.Conv2d:
    for parameter in conv.parameters():
        nn.init.zeros_(parameter)
    return conv


class Block(nn.Module):
    """A residual block whose features the noise level scales and shifts."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.modulation = nn.Linear(EMBEDDING, 2 * width)
        self.second = _zeroed(nn.Conv2d(width, width, 3, padding=1, bias=False))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[..., None, None].chunk(2, 1)
        hidden = torch.addcmul(shift, self.first(x), 1 + scale)
        update: Tensor = self.second(F.silu(hidden))
        return x + update


class SmallUNet(nn.Module):
    """Estimates x₀ from x₀ + sigma · noise, with the preconditioning of EDM (Karras et al., 2022)."""

    def __init__(self, patch: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.patch = patch
        self.stride = patch * 2 ** (len(widths) - 1)
        self.embed = nn.Sequential(nn.Linear(2 * len(FREQUENCIES), EMBEDDING), nn.SiLU())
        self.stem = nn.Conv2d(3 * patch**2, widths[0], 3, padding=1)
        self.encoder = nn.ModuleList(Block(width) for width in widths[:-1])
        self.down = nn.ModuleList(nn.Conv2d(upper, lower, 2, stride=2) for upper, lower in pairwise(widths))
        self.middle = nn.ModuleList(Block(widths[-1]) for _ in range(2))
        self.up = nn.ModuleList(nn.ConvTranspose2d(lower, upper, 2, stride=2) for upper, lower in pairwise(widths))
        self.decoder = nn.ModuleList(Block(width) for width in widths[:-1])
        self.head = _zeroed(nn.Conv2d(widths[0], 3 * patch**2, 3, padding=1))

    def _unet(self, x: Tensor, sigma: Tensor) -> Tensor:
        angles = sigma.log().view(-1, 1) * sigma.new_tensor(FREQUENCIES)
        embedding = self.embed(torch.cat([angles.sin(), angles.cos()], 1))
        patches = F.pixel_unshuffle(x, self.patch)
        x = self.stem(patches.contiguous(memory_format=torch.channels_last))
        skips = []
        for block, down in zip(self.encoder, self.down, strict=True):
            x = block(x, embedding)
            skips.append(x)
            x = down(x)
        for block in self.middle:
            x = block(x, embedding)
        for block, up in zip(reversed(self.decoder), reversed(self.up), strict=True):
            x = block(up(x) + skips.pop(), embedding)
        return F.pixel_shuffle(self.head(x).contiguous(), self.patch)

    def forward(self, x: Tensor, sigma: Tensor) -> Tensor:
        sigma = sigma.view(-1, 1, 1, 1).expand(len(x), 1, 1, 1)
        spread = (sigma**2 + SIGMA_DATA**2).sqrt()
        height, width = x.shape[2:]
        margins = (0, -width % self.stride, 0, -height % self.stride)
        mode = "reflect" if min(height, width) >= self.stride else "replicate"  # a reflection keeps noise looking so
        output = self._unet(F.pad(x / spread, margins, mode), sigma)[..., :height, :width]
        return (SIGMA_DATA / spread) ** 2 * x + output_scale(sigma) * output.to(x.dtype)


def output_scale(sigma: Tensor) -> Tensor:
    """The error of the best estimate that needs no network. Losses are measured in this unit."""
    return sigma * SIGMA_DATA / (sigma**2 + SIGMA_DATA**2).sqrt()
