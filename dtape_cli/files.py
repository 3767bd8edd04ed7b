"""Writing files so that a kill or a full disk never leaves half of one."""

import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dtape_cli.digests import file_digest
from dtape_cli.errors import UserError
from dtape_cli.progress import log

PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


def _take_name(temporary: Path, path: Path) -> None:
    """Only if it is free: another run may have taken it since this one checked."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        beside = temporary.rename(path.with_stem(f"{path.stem}-{temporary.name[1:9]}"))
        raise UserError(f"{path} appeared during this run, and was left as it is. Wrote {beside}.") from None


@contextmanager
def atomic_file(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Write under a temporary name, flush to the disk, then rename. A replaced file keeps its permissions."""
    path = path.resolve()  # write through a link, in place of replacing it
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            with suppress(OSError):  # a new file, or a disk without permissions
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            _take_name(temporary, path)
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_atomically(path: Path, content: bytes, overwrite: bool = True) -> None:
    with atomic_file(path, overwrite) as file:
        file.write(content)


def require_writable(folder: Path) -> None:
    """Fail before the work, and not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write in {folder}: {error.strerror}. Make it writable, or choose another place "
            "(`workdir` moves the workspace)."
        ) from error


def partial_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob(".*") if PARTIAL.fullmatch(path.name)]


def remove_partial_files(folder: Path) -> None:
    """What a kill left. Only for folders with one writer."""
    for path in partial_files(folder):
        path.unlink(missing_ok=True)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Wait for any other dtape that writes this folder. The lock leaves no file, and ends with its process."""
    require_writable(folder)
    with ExitStack() as stack:
        with suppress(ImportError, OSError):  # Windows and some network disks cannot lock a folder
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info(f"Waiting for another command that writes {folder}.")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def require_empty_folder(folder: Path, force: bool) -> None:
    require_writable(folder)
    if not force and set(folder.iterdir()) - set(partial_files(folder)):
        raise UserError(f"{folder} is not empty. Choose another folder, or add `force` to write over it.")


@contextmanager
def staged_folder(folder: Path, force: bool) -> Iterator[Path]:
    """Fill a folder under a hidden name, then move its content in. With `force`, write into the folder itself."""
    if force:
        yield folder
        return
    staging = folder / f".{'0' * 32}.partial"
    if staging.exists():
        shutil.rmtree(staging)
    yield staging
    require_empty_folder(folder, force)
    for entry in staging.iterdir():
        entry.rename(folder / entry.name)
    staging.rmdir()


def require_outside(path: Path, inputs: Iterable[Path], mend: str = "Choose a place outside it.") -> None:
    """dtape writes nothing over what it reads, nor inside it."""
    places = [place for place in (path.resolve(), *path.resolve().parents) if place.exists()]
    for given in inputs:
        if given.exists() and any(map(given.samefile, places)):
            raise UserError(f"Writing {path} would change {given}, which is your input. {mend}")


def require_apart(folder: Path, data: Path) -> None:
    """For a folder that is written from this data."""
    require_outside(folder, [data])
    if data.exists() and data.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{data} is inside {folder}, where it could be overwritten. Choose another folder.")


@dataclass(frozen=True)
class Output:
    """A file that the user asked for: checked before the work, and again as it is written."""

    path: Path
    overwrite: bool

    @classmethod
    def checked(cls, path: Path, force: bool, claims: Path | None = None) -> "Output":
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file. Give a file name.")
        is_claimed = claims is not None and path.exists() and (claims / f"{file_digest(path)}.claim").exists()
        if path.exists() and not force and not is_claimed:
            raise UserError(f"{path} exists. Choose another name, or add `force` to overwrite it.")
        require_writable(path.parent)
        return cls(path, force or is_claimed)

    @contextmanager
    def claimed(self, content: bytes, claims: Path) -> Iterator[None]:
        """Write it. It stays dtape's to replace until the block ends, so a kill inside does not block the rerun."""
        claim = claims / f"{hashlib.sha256(content).hexdigest()}.claim"
        write_atomically(claim, b"")
        write_atomically(self.path, content, self.overwrite)
        yield
        claim.unlink(missing_ok=True)
