"""Tuning the C allocator for tensor work."""

import ctypes
import os
import platform
from pathlib import Path

HAS_GLIBC = platform.libc_ver()[0] == "glibc"
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")  # without them, torch would warn
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h

_is_tuned = False


def tune_allocator() -> None:
    """Avoid page faults: keep freed memory for the next layer's tensors, and take new memory in huge pages.

    This holds for the whole process, so the command calls it and the Python API does not.
    """
    global _is_tuned
    if HUGE_PAGES.exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it once, so no tensor may exist yet
    if HAS_GLIBC:
        _is_tuned = True
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
        allow_heap_growth(True)


def allow_heap_growth(is_allowed: bool) -> None:
    """If not, a large tensor that fits no gap in the heap gets pages of its own, which go back with it."""
    if _is_tuned:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**28 if is_allowed else 2**22)


def trim_heap() -> None:
    """Return the gaps that freed tensors left to the system."""
    if HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
