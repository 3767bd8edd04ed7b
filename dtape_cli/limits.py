"""Refusing, before it starts, work that cannot fit."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from dtape_cli.errors import UserError

LARGEST_SIZE = 4096  # pixels a side, as the classifier gets them
MOST_PIXELS = 250_000_000  # in one image file; the largest phone cameras give 200 million


def describe_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def free_memory() -> int:
    """The least of what the machine, the container and `ulimit -v` leave."""
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            free.append(address_space - used.vms)
        with suppress(OSError, ValueError):  # no container, or one whose limit is "max"
            free.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - used.rss)
    return max(0, int(min(free)))


def require_memory(needed: int, what: object, mend: str, held: int = 0) -> None:
    """`held` is what the process has already, and can use again."""
    if needed > 2**24 and needed > (free := free_memory() + held):  # asking costs more than a small image does
        raise UserError(f"{what} needs {describe_bytes(needed)} of memory, and {describe_bytes(free)} is free. {mend}")


def free_disk(folder: Path) -> int:
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    return shutil.disk_usage(existing).free


def require_disk(needed: int, folder: Path, what: object) -> None:
    if needed > (free := free_disk(folder)):
        raise UserError(
            f"{what} needs {describe_bytes(needed)} in {folder}, and that disk has {describe_bytes(free)} free. "
            "Free some space, or choose another disk."
        )
