"""The official data sets: where they are published, and unpacking them into RobustBench's layout."""

import shutil
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dtape_cli.datasets.arrays import CIFAR10_FOLDER, CIFAR10_TEST_BATCH
from dtape_cli.datasets.manifest import LABELS
from dtape_cli.datasets.names import ALL_CORRUPTIONS, CORRUPTIONS
from dtape_cli.downloading import download, refuse_error_page, require_md5
from dtape_cli.errors import UserError, first_line
from dtape_cli.files import atomic_file, remove_partial_files, require_writable
from dtape_cli.limits import require_disk
from dtape_cli.progress import log


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str
    size: int  # bytes
    folder: str
    needed: tuple[str, ...]
    optional: tuple[str, ...]

    @property
    def file(self) -> str:
        return self.url.rpartition("/")[2]


ARCHIVES = {
    "cifar-10-c": Archive(
        "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar",
        "56bf5dcef84df0e2308c6dcbcbbd8499",
        2_918_471_680,
        "CIFAR-10-C",
        (LABELS, *(f"{name}.npy" for name in CORRUPTIONS)),
        tuple(f"{name}.npy" for name in ALL_CORRUPTIONS if name not in CORRUPTIONS),
    ),
    "cifar-10": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
        171_000_000,
        CIFAR10_FOLDER,
        (CIFAR10_TEST_BATCH,),
        ("batches.meta", *(f"data_batch_{number}" for number in range(1, 6))),
    ),
}


def unpack(path: Path, archive: Archive, folder: Path) -> None:
    """Copy out the expected regular files, by base name alone: no path or link in the archive is followed."""
    staging = folder.with_name(f".{folder.name}.unpacking")
    try:
        with tarfile.open(path) as tar:
            members = {PurePosixPath(member.name).name: member for member in tar if member.isfile()}
            if absent := [name for name in archive.needed if name not in members]:
                raise UserError(f"{path} has no {absent[0]}. Download it again.")
            names = [name for name in (*archive.optional, *archive.needed) if name in members]
            left = [name for name in names if not (staging / name).exists() and not (folder / name).exists()]
            require_disk(sum(members[name].size for name in left), folder, f"Unpacking {path}")
            for name in left:
                with atomic_file(staging / name) as file:
                    shutil.copyfileobj(tar.extractfile(members[name]), file)  # type: ignore[arg-type]
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot unpack {path} ({first_line(error)}). Download it again.") from error
    remove_partial_files(staging)
    if not folder.exists():
        staging.rename(folder)
    elif staging.exists():  # complete the user's own folder, and replace nothing in it
        for name in names:
            if (staging / name).exists() and not (folder / name).exists():
                (staging / name).rename(folder / name)
        shutil.rmtree(staging)


def fetch_archive(archive: Archive, root: Path, mirror: str | None = None, by_hand: Path | None = None) -> Path:
    folder, own_copy = root / archive.folder, root / f".{archive.file}"
    url = f"{mirror.rstrip('/')}/{archive.file}" if mirror else archive.url

    def check(path: Path, origin: object) -> None:
        refuse_error_page(path, origin)
        require_md5(path, archive.md5, origin)

    if all((folder / name).exists() for name in archive.needed):
        log.info(f"Found {folder}.")
    else:
        require_writable(root)
        if users_copy := by_hand or next((p for p in (root / archive.file, folder / archive.file) if p.exists()), None):
            check(users_copy, users_copy)
        elif not own_copy.exists():
            begun = sum(path.stat().st_size for path in root.glob(f".{own_copy.name}.*"))
            require_disk(2 * archive.size - begun, root, f"Downloading and unpacking {archive.file}")
            download(url, own_copy, lambda path: check(path, url))
        unpack(users_copy or own_copy, archive, folder)
    if own_copy.exists():
        own_copy.unlink()
    return folder
