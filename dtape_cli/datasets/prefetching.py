"""Reading the next part while this one is worked on."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def prefetched[Part, Loaded](
    read: Callable[[Part], Loaded], parts: Iterable[Part]
) -> Iterator[Iterator[tuple[Part, Loaded]]]:
    """Gives each part with what was read for it. The reading thread has ended when the block has."""

    def one_ahead() -> Iterator[tuple[Part, Loaded]]:
        reading: list[tuple[Part, Future[Loaded]]] = []
        for part in parts:
            reading.append((part, thread.submit(read, part)))
            if len(reading) > 1:
                earlier, future = reading.pop(0)
                yield earlier, future.result()
        for last, future in reading:
            yield last, future.result()

    with ThreadPoolExecutor(1) as thread:
        yield one_ahead()
