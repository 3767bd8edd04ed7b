"""Noticing classes that a mirror turns into others, such as digits and arrows."""

import torch
from torch import Tensor, nn

from dtape_cli.methods.plus.evidence import surer_half

MOST_OVERTURNED, MOST_OVERTURNED_IN_A_CLASS = 0.12, 1 / 3


class MirrorCheck(nn.Module):
    sure: Tensor  # for each class, over the whole stream
    overturned: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("sure", torch.zeros(classes))
        self.register_buffer("overturned", torch.zeros(classes))

    def observe(self, plain: Tensor, mirrored: Tensor) -> None:
        predicted, is_sure = plain.argmax(1), surer_half(plain)
        self.sure.index_add_(0, predicted, is_sure.float())
        self.overturned.index_add_(0, predicted, (is_sure & (mirrored.argmax(1) != predicted)).float())

    def allows(self, plain: Tensor) -> Tensor:
        """Marks the images whose mirror image may be trusted."""
        is_changed = (self.overturned >= 2) & (self.overturned > MOST_OVERTURNED_IN_A_CLASS * self.sure)
        is_kept_overall = self.overturned.sum() <= MOST_OVERTURNED * self.sure.sum()
        return ~is_changed[plain.argmax(1)] & is_kept_overall
