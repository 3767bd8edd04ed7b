"""Tuning the C allocator for tensor work."""

import ctypes
import platform
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

WORTH_TRIMMING_FROM = 5_000_000  # values in a batch: over 32 images of 224 pixels


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again a layer later.

    This holds for the whole process, so the command calls it and the Python API does not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**28)


def release_gaps(batch: "Tensor") -> None:
    """Before a pass over it. The gaps that earlier ones left rarely fit its tensors, and add up to gigabytes."""
    if batch.is_cpu and batch.numel() >= WORTH_TRIMMING_FROM and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
