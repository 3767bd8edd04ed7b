"""The manifest of `dtape corrupt`'s output. The official layout tells severity only by row; this says which rows."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta, convert

from dtape_cli.errors import UserError, first_line, require_known_version
from dtape_cli.files import write_atomically

MANIFEST, LABELS, CLEAN = "manifest.json", "labels.npy", "clean.npz"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    corruptions: Annotated[list[Annotated[str, Meta(pattern=r"^\w+$")]], Meta(min_length=1)]
    severities: Annotated[list[Annotated[int, Meta(ge=1, le=5)]], Meta(min_length=1)]
    count: Annotated[int, Meta(ge=1)]
    seed: int
    source_digest: str
    class_folders: list[str] | None = None
    complete: bool = False

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(folder / MANIFEST, json.dumps(fields, indent=1).encode())


def read_manifest(folder: Path) -> Manifest | None:
    """None where there is no manifest, or only another program's file of that name."""
    path = folder / MANIFEST
    if not path.exists() or b'"severities"' not in (content := path.read_bytes()):
        return None
    try:
        fields = json.loads(content)
        require_known_version(path, fields.pop("format_version"), FORMAT_VERSION)
        return convert(fields, Manifest)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged ({first_line(error)}). Delete it and run `dtape corrupt --force`."
        ) from error
