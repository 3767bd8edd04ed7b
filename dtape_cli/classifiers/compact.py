"""The architecture of the embedded CIFAR-10 classifier."""

from torch import Tensor, nn

PATCH_FILTERS = 24  # the 12 directions of a 2x2 RGB patch, each with both signs
WIDTHS = (48, 128, 192)


def _stage(width_in: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(width_in, width, 3, padding=1, bias=False),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, width, 3, padding=1, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(),
    )


class CompactNet(nn.Module):
    """Patch whitening and three pooled stages. Maps 32x32 RGB in [0, 1] to ten logits."""

    def __init__(self) -> None:
        super().__init__()
        self.whiten = nn.Conv2d(3, PATCH_FILTERS, 2)
        self.stages = nn.Sequential(*map(_stage, (PATCH_FILTERS, *WIDTHS), WIDTHS))
        self.head = nn.Linear(WIDTHS[-1], 10)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.stages(self.whiten(x - 0.5).relu())
        logits: Tensor = self.head(maps.amax((2, 3)))
        return logits
