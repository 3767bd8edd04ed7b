"""Stopping without losing work: SIGTERM and SIGHUP act like Ctrl-C, and work is saved at intervals."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dtape_cli.errors import UserError

ENDINGS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]  # Windows has no SIGHUP


class Terminated(KeyboardInterrupt):
    """A scheduler is about to take the machine away, or the terminal has gone."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def save_interval() -> float:
    """The longest that finished work stays in memory alone, in seconds."""
    written = os.environ.get("DTAPE_SAVE_SECONDS") or "30"
    try:
        return float(written)
    except ValueError:
        raise UserError(f"DTAPE_SAVE_SECONDS is '{written}'. Make it a plain number, such as 30.") from None


def _heeded(numbers: list[signal.Signals]) -> list[signal.Signals]:
    """nohup and a shell's background jobs ignore some."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def raise_on_ending() -> None:
    def terminate(number: int, _: object) -> None:
        raise Terminated(number)

    for number in _heeded(ENDINGS):
        signal.signal(number, terminate)


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Hold the first Ctrl-C or ending until the block ends; a second acts at once. Yields what is held."""
    held: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield held
        return

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def hold(number: int, _: object) -> None:
        held.append(number)
        restore()

    previous = {number: signal.signal(number, hold) for number in _heeded([signal.SIGINT, *ENDINGS])}
    try:
        yield held
    finally:
        restore()
    if held:
        signal.raise_signal(held[0])
