"""Tuning the C allocator for tensor work."""

import ctypes
import os
import platform
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")  # without them, torch would warn
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
WORTH_TRIMMING_FROM = 5_000_000  # values in a batch: over 32 images of 224 pixels

_keeps_freed_memory = False


def tune_allocator() -> None:
    """Avoid page faults: keep freed memory for the next layer's tensors, and take new memory in huge pages.

    This holds for the whole process, so the command calls it and the Python API does not.
    """
    global _keeps_freed_memory
    if HUGE_PAGES.exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it once, so no tensor may exist yet
    if HAS_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(M_MMAP_THRESHOLD, 2**28)
        _keeps_freed_memory = True


def stop_heap_growth() -> None:
    """From now on, a large tensor that fits no gap in the heap gets pages of its own, which go back with it."""
    if _keeps_freed_memory:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**22)


def trim_heap() -> None:
    """Return the gaps that freed tensors left to the system."""
    if HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def release_gaps(batch: "Tensor") -> None:
    """Before a pass over it. The gaps that earlier ones left rarely fit its tensors, and add up to gigabytes."""
    if batch.is_cpu and batch.numel() >= WORTH_TRIMMING_FROM:
        trim_heap()
