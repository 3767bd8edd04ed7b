"""Watching adaptation without labels: agreement with the frozen model, and the spread of the predicted classes."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from dtape_cli.progress import log

WINDOW = 256  # the latest images that both models saw
ENOUGH_IMAGES, FEWEST_IMAGES = 64, 16  # to judge well, and to judge at all
LIKE_THE_FROZEN = 80  # an agreement, in percent, at which a narrow spread is not of the method's making
EXPECTED_SPREAD = 5  # at least, so that a collapse in the very first batches shows too


def spread(classes: Iterable[int]) -> float:
    """The effective number of classes: the exponential of their entropy."""
    counts = Counter(classes).values()
    total = sum(counts)
    return math.exp(-sum(count / total * math.log(count / total) for count in counts))


@dataclass
class Health:
    classes: int
    classes_may_be_few: bool = False  # in a class-sorted stream, a narrow spread is the right answer
    adapted: list[int] = field(default_factory=list)
    frozen: list[int] = field(default_factory=list)
    widest: float = 0.0  # the greatest spread so far, of either model
    collapsed: bool = False

    @property
    def agreement(self) -> float:
        """In percent."""
        return 100 * sum(a == b for a, b in zip(self.adapted, self.frozen, strict=True)) / max(1, len(self.adapted))

    @property
    def spread(self) -> float:
        return spread(self.adapted)

    def __str__(self) -> str:
        return f"agreement with the frozen model {self.agreement:.0f}%, spread {self.spread:.1f} classes"

    def observe(self, adapted: list[int], frozen: list[int]) -> None:
        self.adapted, self.frozen = (self.adapted + adapted)[-WINDOW:], (self.frozen + frozen)[-WINDOW:]
        if self.collapsed or self.classes_may_be_few or len(self.adapted) < FEWEST_IMAGES:
            return
        self.widest = max(self.widest, min(self.classes, EXPECTED_SPREAD), self.spread, spread(self.frozen))
        # Agreement alone tells little: under a strong shift it is the frozen model that is wrong, or collapsed.
        has_narrowed = self.spread < self.widest / 3 and self.agreement < LIKE_THE_FROZEN
        if has_narrowed or (self.spread < 1.5 and self.agreement < 50):
            self.collapsed = True
            log.warning(
                f"The predictions have collapsed: {self}. Unless the images are of so few classes, lower `lr` or "
                "try another method."
            )
