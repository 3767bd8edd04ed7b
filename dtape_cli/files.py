"""Writing files so that a kill or a full disk never leaves half of one."""

import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dtape_cli.digests import file_digest
from dtape_cli.errors import UserError

PARTIAL = ".partial"


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Write under a temporary name, flush to the disk, then rename."""
    path = path.resolve()  # write through a link, in place of replacing it
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def require_writable(folder: Path) -> None:
    """Fail before the work, and not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write in {folder}: {error.strerror}. Make it writable, or choose another place "
            "(--workdir moves the workspace)."
        ) from error


@contextmanager
def claimed_file(path: Path, content: bytes, claims: Path) -> Iterator[None]:
    """Write a file that stays dtape's to replace until the block ends, so a kill inside it does not block the rerun."""
    claim = claims / f"{hashlib.sha256(content).hexdigest()}.claim"
    write_atomically(claim, b"")
    write_atomically(path, content)
    yield
    claim.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """What a kill left. Only for folders with one writer."""
    for path in folder.glob(f".*{PARTIAL}"):
        path.unlink(missing_ok=True)


def require_new_file(path: Path, force: bool, claims: Path | None = None) -> None:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file. Give a file name.")
    if path.exists() and not force and not (claims and (claims / f"{file_digest(path)}.claim").exists()):
        raise UserError(f"{path} exists. Choose another name, or add --force to overwrite it.")
    require_writable(path.parent)
