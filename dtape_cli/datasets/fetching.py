"""The official data sets: where they are published, and unpacking them into RobustBench's layout."""

import gzip
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dtape_cli.datasets.arrays import CIFAR10_FOLDER, CIFAR10_TEST_BATCH
from dtape_cli.datasets.manifest import LABELS
from dtape_cli.datasets.names import CORRUPTIONS, VALIDATION_CORRUPTIONS
from dtape_cli.downloading import download, refuse_error_page, require_checksum
from dtape_cli.errors import UserError, first_line
from dtape_cli.files import atomic_file, remove_partial_files, require_writable
from dtape_cli.limits import require_disk
from dtape_cli.progress import log


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str  # ALGORITHM:DIGEST
    size: int  # bytes

    @property
    def file(self) -> str:
        return self.url.rpartition("/")[2]

    def own_copy(self, root: Path) -> Path:
        return root / f".{self.file}"


@dataclass(frozen=True)
class Archive(Download):
    folder: str
    needed: tuple[str, ...]
    optional: tuple[str, ...]


CORRUPTED_ARRAYS = (LABELS, *(f"{name}.npy" for name in CORRUPTIONS))
VALIDATION_ARRAYS = tuple(f"{name}.npy" for name in VALIDATION_CORRUPTIONS)
ARCHIVES = {
    "cifar-10-c": Archive(
        "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar",
        "md5:56bf5dcef84df0e2308c6dcbcbbd8499",
        2_918_471_680,
        "CIFAR-10-C",
        CORRUPTED_ARRAYS,
        VALIDATION_ARRAYS,
    ),
    "cifar-100-c": Archive(
        "https://zenodo.org/records/3555552/files/CIFAR-100-C.tar",
        "md5:11f0ed0f1191edbf9fa23466ae6021d3",
        2_918_473_216,
        "CIFAR-100-C",
        CORRUPTED_ARRAYS,
        VALIDATION_ARRAYS,
    ),
    "cifar-10": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "md5:c58f30108f718f92721af3b95e74349a",
        171_000_000,
        CIFAR10_FOLDER,
        (CIFAR10_TEST_BATCH,),
        ("batches.meta", *(f"data_batch_{number}" for number in range(1, 6))),
    ),
}


@contextmanager
def at_hand(
    wanted: Download, root: Path, folder: Path, unpacked: int, mirror: str | None, by_hand: Path | None
) -> Iterator[Path]:
    """The checked file: the user's own, or a download, which is deleted once the block has succeeded."""
    own_copy = wanted.own_copy(root)
    url = f"{mirror.rstrip('/')}/{wanted.file}" if mirror else wanted.url

    def check(path: Path, origin: object) -> None:
        refuse_error_page(path, origin)
        require_checksum(path, wanted.checksum, origin)

    require_writable(root)
    users_copy = by_hand or next((path for path in (root / wanted.file, folder / wanted.file) if path.exists()), None)
    if users_copy:
        check(users_copy, users_copy)
    elif not own_copy.exists():
        begun = sum(path.stat().st_size for path in root.glob(f".{own_copy.name}.*"))
        require_disk(wanted.size + unpacked - begun, root, f"Downloading and unpacking {wanted.file}")
        download(url, own_copy, lambda path: check(path, url))
    yield users_copy or own_copy
    own_copy.unlink(missing_ok=True)


@contextmanager
def explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"Cannot unpack {path} ({first_line(error)}). Download it again.") from error


def unpack(path: Path, archive: Archive, folder: Path) -> None:
    """Copy out the expected regular files, by base name alone: no path or link in the archive is followed."""
    staging = folder.with_name(f".{folder.name}.unpacking")
    with explaining_damage(path), tarfile.open(path) as tar:
        members = {PurePosixPath(member.name).name: member for member in tar if member.isfile()}
        if absent := [name for name in archive.needed if name not in members]:
            raise UserError(f"{path} has no {absent[0]}. Download it again.")
        names = [name for name in (*archive.optional, *archive.needed) if name in members]
        left = [name for name in names if not (staging / name).exists() and not (folder / name).exists()]
        require_disk(sum(members[name].size for name in left), folder, f"Unpacking {path}")
        for name in left:
            with atomic_file(staging / name) as file:
                shutil.copyfileobj(tar.extractfile(members[name]), file)  # type: ignore[arg-type]
    remove_partial_files(staging)
    if not folder.exists():
        staging.rename(folder)
    elif staging.exists():  # complete the user's own folder, and replace nothing in it
        for name in names:
            if (staging / name).exists() and not (folder / name).exists():
                (staging / name).rename(folder / name)
        shutil.rmtree(staging)


def fetch_archive(archive: Archive, root: Path, mirror: str | None = None, by_hand: Path | None = None) -> Path:
    folder = root / archive.folder
    if not all((folder / name).exists() for name in archive.needed):
        with at_hand(archive, root, folder, archive.size, mirror, by_hand) as path:
            unpack(path, archive, folder)
        return folder
    log.info(f"Found {folder}.")
    if archive.own_copy(root).exists():
        archive.own_copy(root).unlink()
    return folder
