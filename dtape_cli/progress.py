"""Notes and progress, on stderr. Without a terminal, a long job logs a line now and then."""

import logging
import os
import sys
import time
from typing import TYPE_CHECKING

from dtape_cli.text import printable

if TYPE_CHECKING:
    import rich.progress

log = logging.getLogger("dtape")

SECONDS_BETWEEN_LINES = 30


def describe_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def _terminal_bar() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    columns = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
    ]
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    return progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, speed_estimate_period=600
    )


class Progress:
    """Counts work, and estimates the time left from the rate so far."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self.label, self.total, self.done = label, total, done
        self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        is_animated = sys.stderr.isatty() and log.isEnabledFor(logging.INFO) and not os.environ.get("NO_COLOR")
        self._bar = _terminal_bar() if is_animated else None

    def __enter__(self) -> "Progress":
        if self._bar:
            self._task = self._bar.add_task(self.label, total=self.total, completed=self.done, status="")
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, count: int, status: str = "") -> None:
        self.done += count
        now = time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=self.done, status=printable(status))
        elif now - self._last_line >= SECONDS_BETWEEN_LINES and self.done < self.total:
            self._last_line = now
            line = f"{self.label}: {self.done:,} of {self.total:,}"
            if self.done > self._done_at_start:
                left = (self.total - self.done) * (now - self._started) / (self.done - self._done_at_start)
                line += f", about {describe_duration(left)} left"
            log.info(f"{line}. {status}")
