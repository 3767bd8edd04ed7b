"""The interval for a difference between two error rates on the same images."""

import math

Z = 1.959964  # for 95%
HALVINGS = 50


def _is_plausible(change: float, fixed: int, broken: int, count: int) -> bool:
    """Tango's score test (1998), with a correction for continuity. At no change, it is McNemar's."""
    linear = -fixed - broken + (2 * count - broken + fixed) * change
    constant = -fixed * change * (1 - change)
    fixed_rate = (math.sqrt(max(0.0, linear**2 - 8 * count * constant)) - linear) / (4 * count)
    variance = count * (2 * fixed_rate + change * (1 - change))
    return abs(broken - fixed - count * change) - 1 <= Z * math.sqrt(max(0.0, variance))


def paired_interval(fixed: int, broken: int, count: int) -> tuple[float, float]:
    """For (broken - fixed) / count, at 95%."""

    def bound(outside: float) -> float:
        inside = (broken - fixed) / count
        for _ in range(HALVINGS):
            middle = (inside + outside) / 2
            if _is_plausible(middle, fixed, broken, count):
                inside = middle
            else:
                outside = middle
        return inside

    return bound(-1.0), bound(1.0)
