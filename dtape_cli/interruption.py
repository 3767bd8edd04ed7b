"""Stopping without losing work: SIGTERM acts like Ctrl-C, and work is saved at intervals."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Terminated(KeyboardInterrupt):
    """SIGTERM, as a scheduler sends it before it takes the machine away."""


def save_interval() -> float:
    """The longest that finished work stays in memory alone, in seconds."""
    return float(os.environ.get("DTAPE_SAVE_SECONDS", 30))


def raise_on_sigterm() -> None:
    def terminate(*_: object) -> None:
        raise Terminated

    signal.signal(signal.SIGTERM, terminate)


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Hold the first Ctrl-C or SIGTERM until the block ends; a second acts at once. Yields what is held."""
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

    heeded = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, hold) for number in heeded}
    try:
        yield held
    finally:
        restore()
    if held:
        signal.raise_signal(held[0])
