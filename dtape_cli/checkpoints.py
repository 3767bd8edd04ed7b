"""Files of tensors and plain values, with a version and a checksum. Reading one runs no code."""

import io
import pickle
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dtape_cli.errors import UserError, require_known_version
from dtape_cli.files import atomic_file
from dtape_cli.progress import log


class DamagedFileError(UserError):
    """It is of another kind, or it is no longer as it was written."""


@dataclass(frozen=True)
class Format:
    kind: str
    version: int

    def _header(self, version: int, payload: bytes | memoryview) -> bytes:
        """The checksum covers the version, so that a flipped bit does not pass for a later release."""
        return f"dtape {self.kind} {version} {zlib.crc32(payload, version):08x}\n".encode()

    def write(self, path: Path, content: dict[str, Any], overwrite: bool = True) -> None:
        payload = io.BytesIO()
        torch.save(content, payload)
        with atomic_file(path, overwrite) as file:
            file.write(self._header(self.version, payload.getbuffer()))
            file.write(payload.getbuffer())

    def version_of(self, path: Path) -> int | None:
        """As its first line claims. None for a file of another kind."""
        with path.open("rb") as file:
            claim = re.match(rb"dtape %s (\d+) " % self.kind.encode(), file.readline(100))
        return int(claim[1]) if claim else None

    def read(self, path: Path) -> dict[str, Any]:
        """Its tensors are on the CPU."""
        with path.open("rb") as file:
            header = file.readline(100)
            payload = file.read()
        damaged = DamagedFileError(f"{path} is damaged, or is no {self.kind} file of dtape's. Check the path.")
        version = self.version_of(path)
        if version is None or header != self._header(version, payload):
            raise damaged
        require_known_version(path, version, self.version)
        try:
            return dict(torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True))
        except (pickle.UnpicklingError, RuntimeError, EOFError, TypeError, ValueError) as error:
            raise damaged from error

    def read_if_sound(self, path: Path) -> dict[str, Any] | None:
        """For work that can be done again."""
        try:
            return self.read(path)
        except FileNotFoundError:
            return None
        except DamagedFileError:
            log.warning(f"The checkpoint {path} is damaged, so the work starts from its beginning.")
            return None
