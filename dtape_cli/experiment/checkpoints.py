"""The state of an unfinished run, from which the same command goes on."""

import io
import zlib
from pathlib import Path
from typing import Any

import torch

from dtape_cli.errors import require_known_version
from dtape_cli.files import atomic_file
from dtape_cli.progress import log

FORMAT_VERSION = 1
MAGIC = b"dtape checkpoint"


def _header(version: int, payload: bytes | memoryview) -> bytes:
    """The checksum covers the version, so that a flipped bit does not pass for a later release."""
    return b"%s %d %08x\n" % (MAGIC, version, zlib.crc32(payload, version))


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    payload = io.BytesIO()
    torch.save(state, payload)
    with atomic_file(path) as file:
        file.write(_header(FORMAT_VERSION, payload.getbuffer()))
        file.write(payload.getbuffer())


def read_checkpoint(path: Path, device: torch.device) -> dict[str, Any] | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        header, payload = file.readline(100), file.read()
    version = header.removeprefix(MAGIC + b" ").partition(b" ")[0]
    if not version.isdigit() or header != _header(int(version), payload):
        log.warning(f"The checkpoint {path} is damaged, so the run starts from its beginning.")
        return None
    require_known_version(path, int(version), FORMAT_VERSION)
    return dict(torch.load(io.BytesIO(payload), map_location=device, weights_only=True))
