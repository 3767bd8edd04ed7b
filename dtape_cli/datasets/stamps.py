"""Remembering images' keys by their files' path, size and time, so that planning a job decodes nothing."""

import hashlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from dtape_cli.datasets.pixels import KEY_BYTES, KEY_TYPE, Keys, Rows
from dtape_cli.files import write_atomically

CHECKSUM_BYTES = 32


def file_stamp(path: str | Path) -> bytes:
    """It has the time of the last change too, which a copy that keeps modification times cannot keep."""
    status = Path(path).stat()
    facts = (str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(ascii(facts).encode()).digest()[:KEY_BYTES]


def row_stamps(stamp: bytes, rows: Rows, bit_depth: int | None = None) -> Keys:
    """For images that share one file."""
    stamp = hashlib.sha256(stamp + str(bit_depth).encode()).digest()[:KEY_BYTES]
    halves = np.tile(np.frombuffer(stamp, "<i8"), (len(rows), 1))
    halves[:, 1] ^= rows
    return halves.view(KEY_TYPE).ravel()


class KeyMemory:
    """Pairs of a stamp and a key, in one file. It only saves time, so a damaged or unwritable file is no error."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pairs = np.empty((0, 2), KEY_TYPE)  # sorted by stamp
        with suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(content[CHECKSUM_BYTES:]).digest() == content[:CHECKSUM_BYTES]:
                self._pairs = np.frombuffer(content, KEY_TYPE, offset=CHECKSUM_BYTES).reshape(-1, 2)

    def recall(self, stamps: Keys) -> Keys:
        """Empty where a stamp is not known."""
        keys = np.zeros(len(stamps), KEY_TYPE)
        places = np.searchsorted(self._pairs[:, 0], stamps)
        is_known = np.searchsorted(self._pairs[:, 0], stamps, "right") > places
        keys[is_known] = self._pairs[places[is_known], 1]
        return keys

    def remember(self, stamps: Keys, keys: Keys, most: int) -> None:
        """Old pairs are dropped once there are over `most`, as those of changed files would pile up."""
        if np.array_equal(self.recall(stamps), keys):
            return
        old = self._pairs if len(self._pairs) <= most else self._pairs[:0]
        pairs = np.concatenate([np.stack([stamps, keys], 1), old])
        self._pairs = pairs[np.unique(pairs[:, 0], return_index=True)[1]]
        content = self._pairs.tobytes()
        with suppress(OSError):
            write_atomically(self._path, hashlib.sha256(content).digest() + content)
