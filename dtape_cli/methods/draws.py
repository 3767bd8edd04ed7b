"""Where the built-in methods get their random numbers: from their step's own generators, which no thread shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_generators: ContextVar[dict[str, torch.Generator] | None] = ContextVar("generators", default=None)


def generator(device: torch.device | None = None) -> torch.Generator | None:
    """None, which stands for torch's own, outside a `seeded` block."""
    generators = _generators.get() or {}
    return generators.get(device.type if device else "cpu")


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    places = {torch.device("cpu"), device}
    token = _generators.set({place.type: torch.Generator(place).manual_seed(seed) for place in places})
    try:
        yield
    finally:
        _generators.reset(token)
