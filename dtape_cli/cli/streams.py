"""Going on with the work when no one reads its notes."""

import io
import os
import sys
from typing import Any


class _Notes(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:  # a closed pipe, or a terminal that has hung up
            return len(content)


def outlast_closed_streams() -> None:
    """A closed descriptor must be taken, or a library's message would land in the next file that is opened."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
            setattr(sys, name, os.fdopen(number, "w", closefd=False))
    if os.name == "posix":  # a Windows console is no plain file
        notes = _Notes(2, "w", closefd=False)
        sys.stderr = io.TextIOWrapper(notes, sys.stderr.encoding, "backslashreplace", write_through=True)
