"""The Wide ResNet (Zagoruyko and Komodakis, 2016), with the parameter names of RobustBench's checkpoints."""

from collections import OrderedDict

from torch import Tensor, nn


class PreActivationBlock(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(width_in)
        self.conv1 = nn.Conv2d(width_in, width, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.convShortcut = nn.Conv2d(width_in, width, 1, stride, bias=False) if width_in != width else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.bn1(x).relu()
        residual: Tensor = self.conv2(self.bn2(self.conv1(active)).relu())
        return residual.add(x if self.convShortcut is None else self.convShortcut(active))


def _group(width_in: int, width: int, stride: int, blocks: int) -> nn.Module:
    later = (PreActivationBlock(width, width) for _ in range(blocks - 1))
    return nn.Sequential(OrderedDict(layer=nn.Sequential(PreActivationBlock(width_in, width, stride), *later)))


class WideResNet(nn.Module):
    """Takes RGB in [0, 1] with no normalisation. The defaults are RobustBench's "Standard"."""

    def __init__(self, depth: int = 28, widen: int = 10, classes: int = 10) -> None:
        super().__init__()
        blocks = (depth - 4) // 6
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.block1 = _group(16, 16 * widen, 1, blocks)
        self.block2 = _group(16 * widen, 32 * widen, 2, blocks)
        self.block3 = _group(32 * widen, 64 * widen, 2, blocks)
        self.bn1 = nn.BatchNorm2d(64 * widen)
        self.fc = nn.Linear(64 * widen, classes)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.block3(self.block2(self.block1(self.conv1(x))))
        logits: Tensor = self.fc(self.bn1(maps).relu().mean((2, 3)))
        return logits
