"""One immutable HDF5 file of projections. docs/formats.md describes it."""

import errno
import hashlib
import io
import json
import re
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dtape_cli.cache.recipes import Recipe, recipe_name
from dtape_cli.datasets.pixels import KEY_BYTES, KEY_TYPE, Keys, Pixels, Rows
from dtape_cli.errors import first_line, require_known_version
from dtape_cli.files import write_atomically
from dtape_cli.progress import log

FORMAT_VERSION = 1
DAMAGED = ".damaged"
OWN_NAME = re.compile(r"[a-z]+-[0-9a-f]{16}-[0-9a-f]{16}")  # any other file in the folder is the user's
COPYING_SECONDS = 600  # a short file that was written more recently may still be arriving
SUPERBLOCK_BYTES = 96
DENSE = 3  # rows that lie this close are read faster as one span
TEXT_ATTRIBUTES = ("settings", "precision", "diffusion")


class DamagedShardError(Exception):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"The shard {path} is damaged ({cause})")
        self.path = path


@dataclass(frozen=True)
class Shard:
    path: Path
    recipe: Recipe
    precision: str
    diffusion: str  # the model's name, by which a machine without its weights finds the recipe
    size: int
    keys: Keys
    checksums: NDArray[np.uint32]


def _checksums(images: Pixels) -> NDArray[np.uint32]:
    return np.array([zlib.crc32(image) for image in images], "<u4")


def _index_digest(texts: list[bytes], keys: NDArray[Any], checksums: NDArray[np.uint32]) -> bytes:
    return hashlib.sha256(b"\0".join([*texts, keys.tobytes(), checksums.tobytes()])).hexdigest().encode()


def write_shard(folder: Path, recipe: Recipe, precision: str, diffusion: str, keys: Keys, images: Pixels) -> Path:
    texts = [text.encode() for text in (json.dumps(recipe, sort_keys=True), precision, diffusion or "none")]
    checksums = _checksums(images)
    # Built in memory, as HDF5 does not recover from a full disk. From format 1.8 on, it checksums its own metadata.
    content = io.BytesIO()
    with h5py.File(content, "w", libver=("v108", "v108")) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        for name, text in zip(TEXT_ATTRIBUTES, texts, strict=True):
            file.attrs[name] = np.bytes_(text)  # of fixed length: HDF5 keeps other strings where it has no checksum
        file.attrs["index_sha256"] = np.bytes_(_index_digest(texts, keys, checksums))
        file["keys"] = np.frombuffer(keys.tobytes(), np.uint8).reshape(-1, KEY_BYTES)
        file["crc32"] = checksums
        file["images"] = images
    path = folder / f"{recipe_name(recipe)}-{uuid.uuid4().hex[:16]}.h5"
    write_atomically(path, content.getvalue())
    return path


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # Through a file of our own: by name, HDF5 would clash with a handle that this process already has.
        with path.open("rb") as raw, h5py.File(raw, "r") as file:
            yield file
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, IndexError, OverflowError) as error:
        # The system's refusal says nothing about the content.
        if isinstance(error, OSError) and error.errno not in (None, 0, errno.EINVAL):
            raise OSError(error.errno, "Cannot read this shard", str(path)) from error
        raise DamagedShardError(path, first_line(error)) from error


def read_shard(path: Path) -> Shard:
    """All but the images."""
    with _opened(path) as file:
        require_known_version(path, int(file.attrs["format_version"]), FORMAT_VERSION)
        texts = [bytes(file.attrs[name]) for name in TEXT_ATTRIBUTES]
        keys, checksums = file["keys"][()], file["crc32"][()]
        if _index_digest(texts, keys, checksums) != file.attrs["index_sha256"]:
            raise ValueError("its index does not match its checksum")
        settings, precision, diffusion = (text.decode() for text in texts)
        keys = keys.view(KEY_TYPE).ravel()
        return Shard(path, json.loads(settings), precision, diffusion, file["images"].shape[1], keys, checksums)


def read_images(shard: Shard, rows: Rows | None = None) -> Pixels:
    rows = np.arange(len(shard.keys)) if rows is None else rows
    with _opened(shard.path) as file:
        if np.ptp(rows) < DENSE * len(rows):
            images = file["images"][rows.min() : rows.max() + 1][rows - rows.min()]
        else:
            distinct, places = np.unique(rows, return_inverse=True)
            images = file["images"][distinct][places]
        if (_checksums(images) != shard.checksums[rows]).any():
            raise ValueError("an image does not match its checksum")
    return np.asarray(images)


def set_aside(damage: DamagedShardError) -> None:
    """Name a damaged shard, and rename it so that no later run meets it."""
    with suppress(OSError):  # a read-only cache, or another process came first
        is_short = "truncated" in str(damage) or damage.path.stat().st_size < SUPERBLOCK_BYTES
        if is_short and time.time() - damage.path.stat().st_mtime < COPYING_SECONDS:
            log.warning(f"The shard {damage.path} is incomplete, and may still be being copied. It is not used.")
            return
        log.warning(f"{damage}. It will not be used.")
        damage.path.rename(damage.path.with_suffix(DAMAGED))


def readable_shards(paths: list[Path], check_images: bool = False) -> Iterator[Shard]:
    for path in paths:
        try:
            shard = read_shard(path)
            if check_images:
                read_images(shard)
        except DamagedShardError as damage:
            set_aside(damage)
        except FileNotFoundError:
            continue  # pruned or set aside since it was listed
        else:
            yield shard


def shard_paths(folder: Path, prefix: str = "", suffix: str = ".h5") -> list[Path]:
    return sorted(path for path in folder.glob(f"{prefix}*{suffix}") if OWN_NAME.fullmatch(path.stem))
