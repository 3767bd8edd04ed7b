"""SHA-256 digests, which name everything that dtape stores."""

import hashlib
import json
from pathlib import Path


def digest_of(value: object) -> str:
    """The digest of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()
