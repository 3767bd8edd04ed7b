"""Settings as data: which images come when."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.benchmark import default_corruptions
from dtape_cli.datasets.names import ALL_CORRUPTIONS, LARGEST_SMALL, SEVERITIES
from dtape_cli.datasets.pixels import Rows
from dtape_cli.errors import UserError, require_choice

SETTINGS = ("sudden", "gradual", "reset", "mixed", "correlated")
ORDERS = ("standard", "shuffled")
RAMP = (1, 2, 3, 4, 5, 4, 3, 2, 1)
SHORTEST_LAST_BATCH = 32


class Segment(NamedTuple):
    shift: Shift
    round: int


class Block(NamedTuple):
    """Segments whose images are dealt into batches together."""

    segments: range
    resets: bool


def default_batch_size(side: int, is_benchmark: bool) -> int:
    """The published ones. The gradients of 64 large images take much memory, so plain data gets half."""
    if side <= LARGEST_SMALL:
        return 200
    return 64 if is_benchmark else 32


def check_shifts(corruptions: Sequence[str], severities: Sequence[int], further: Sequence[str] = ()) -> None:
    for name in corruptions:
        require_choice("corruption", name, dict.fromkeys([*ALL_CORRUPTIONS, *further]))
    if wrong := [severity for severity in severities if severity not in SEVERITIES]:
        raise UserError(f"There is no severity {wrong[0]}. Choose from 1 to 5.")


def select_shifts(source: Source, setting: str, corruptions: Sequence[str], severities: Sequence[int]) -> list[Shift]:
    """One round's segments. Named corruptions come in the order given."""
    require_choice("setting", setting, SETTINGS)
    check_shifts(corruptions, severities, source.corruptions)
    if not source.corruptions:
        if corruptions or severities or setting == "gradual":
            raise UserError(
                f"{source.name} is plain data, with no corruptions or severities. Make them with "
                "`dtape corrupt SRC DEST`, and give DEST to `data`."
            )
        return [Shift()]
    if setting == "gradual" and severities:
        raise UserError("The gradual setting runs through all severities. Leave out `severity`.")
    levels = RAMP if setting == "gradual" else list(dict.fromkeys(severities)) or [max(source.severities)]
    for kind, asked, held in (("corruption", corruptions, source.corruptions), ("severity", levels, source.severities)):
        if absent := [one for one in asked if one not in held]:
            raise UserError(
                f"{source.name} has no {kind} {absent[0]}, only {', '.join(map(str, held))}. "
                "Get it with `dtape fetch`, or write it with `dtape corrupt`."
            )
    return [
        Shift(name, level) for name in dict.fromkeys(corruptions or default_corruptions(source)) for level in levels
    ]


@dataclass(frozen=True)
class Stream:
    shifts: Sequence[Shift]
    setting: str = "sudden"
    order: str = "standard"
    rounds: int = 1
    batch_size: int = 200
    shuffled: bool = False  # the images within a segment
    seed: int = 0
    earlier_segments: int = 0  # of the runs that this one goes on from

    def __post_init__(self) -> None:
        require_choice("order", self.order, ORDERS)

    @cached_property
    def segments(self) -> list[Segment]:
        names = list(dict.fromkeys(shift.corruption for shift in self.shifts))
        if self.order == "shuffled":
            names = [names[index] for index in np.random.default_rng(self.seed).permutation(len(names))]
        shifts = [shift for name in names for shift in self.shifts if shift.corruption == name]
        return [Segment(shift, number + 1) for number in range(self.rounds) for shift in shifts]

    @cached_property
    def blocks(self) -> list[Block]:
        length = len(self.shifts) if self.setting == "mixed" else 1
        visits = [(segment.shift.corruption, segment.round) for segment in self.segments]
        blocks = []
        for first in range(0, len(visits), length):
            is_new_visit = first == 0 or visits[first] != visits[first - 1]
            blocks.append(Block(range(first, first + length), self.setting == "reset" and is_new_visit))
        return blocks

    def batches(self, block: Block, count: int, labels: Rows | None) -> list[Rows]:
        """Positions among the block's images, whose segments of `count` images lie end to end."""
        order = np.arange(len(block.segments) * count)
        if self.shuffled or self.setting == "mixed":
            np.random.default_rng([self.seed, self.earlier_segments + block.segments.start]).shuffle(order)
        if self.setting == "correlated":
            assert labels is not None
            order = order[np.argsort(labels[order], kind="stable")]
        starts = list(range(0, len(order), self.batch_size))
        if len(starts) > 1 and len(order) - starts[-1] < min(SHORTEST_LAST_BATCH, self.batch_size):
            starts.pop()  # a few leftovers have poor statistics of their own, so they join the batch before
        return [order[start:end] for start, end in pairwise([*starts, len(order)])]
