"""Seeding the process's own generators for one step, for code that draws from them."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_in_use = threading.RLock()  # there is one set of them, so adapters take turns


@contextmanager
def seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """Afterwards they are as they were."""
    devices = [] if device.type == "cpu" else [device]
    with _in_use, torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
