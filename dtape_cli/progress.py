"""Notes and progress, on stderr. Without a terminal, a long job logs a line now and then."""

import logging
import sys
import time

from tqdm import tqdm

log = logging.getLogger("dtape")

SECONDS_BETWEEN_LINES = 30


def describe_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


class Progress:
    """Counts work, and estimates the time left from the rate so far."""

    def __init__(self, label: str, total: int, done: int = 0, unit: str = "image") -> None:
        self.label, self.total, self.done = label, total, done
        self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        self._animated = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._bar = tqdm(desc=label, total=total, initial=done, unit=unit, leave=False, disable=not self._animated)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, count: int, status: str = "") -> None:
        self.done += count
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(count)
        now = time.monotonic()
        if self._animated or now - self._last_line < SECONDS_BETWEEN_LINES or self.done >= self.total:
            return
        self._last_line = now
        line = f"{self.label}: {self.done:,} of {self.total:,}"
        if self.done > self._done_at_start:
            left = (self.total - self.done) * (now - self._started) / (self.done - self._done_at_start)
            line += f", about {describe_duration(left)} left"
        log.info(f"{line}. {status}")
