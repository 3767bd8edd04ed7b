"""Run records: JSON files that say what a result is and all that produced it. docs/formats.md describes them."""

import json
import platform
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dtape_cli import __version__
from dtape_cli.digests import digest_of
from dtape_cli.errors import NewerFormatError, first_line, require_known_version
from dtape_cli.files import write_atomically
from dtape_cli.progress import log

FORMAT_VERSION = 1
LIBRARIES = ("torch", "torchvision", "timm", "transformers", "diffusers", "numpy", "scikit-learn")

Record = dict[str, Any]


def _without(part: Record | None, *keys: str) -> Record | None:
    return part and {key: value for key, value in part.items() if key not in keys}


def table_key(record: Record) -> str:
    """One stream and one classifier, by content: what they are called and where they lie does not count."""
    return digest_of([record["kind"], _without(record["stream"], "data"), _without(record["classifier"], "name")])


def row_key(record: Record) -> str:
    method = record["method"]
    if method.get("version") == 1:  # which records from before methods had versions leave unsaid
        method = _without(method, "version")
    if method.get("options", {}).get("optimiser") == "adam" and method["code_digest"] is None:  # and so this option
        method = method | {"options": _without(method["options"], "optimiser")}
    return digest_of([method, _without(record["projection"], "diffusion")])


def record_name(record: Record) -> str:
    """The same run gets the same name, so repeating it replaces its record."""
    words = re.sub(r"[^A-Za-z0-9]+", "-", f"{record['method']['name']} {record['stream']['setting']}")[-60:]
    return f"{words.strip('-')}-{digest_of([table_key(record), row_key(record), record['seed']])[:16]}"


def write_record(folder: Path, record: Record, device: str) -> Path:
    from importlib.metadata import distributions

    found = {name: next(iter(distributions(name=name)), None) for name in LIBRARIES}
    versions = {"dtape": __version__, "python": platform.python_version()} | {
        n: d.version for n, d in found.items() if d
    }
    whole = {
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(),
        "environment": {"device": device, "versions": versions},
        **record,
    }
    path = folder / f"{record_name(record)}.json"
    write_atomically(path, json.dumps(whole).encode())
    return path


def read_record(path: Path) -> Record | None:
    """None, with a warning, for a record that is broken or from a later release."""
    try:
        record: Record = json.loads(path.read_bytes())
        require_known_version(path, record["format_version"], FORMAT_VERSION)
        record_name(record)
        return record | {"path": str(path)}
    except NewerFormatError as error:
        log.warning(f"Left out: {error}")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        log.warning(f"Left out the broken record {path} ({type(error).__name__}: {first_line(error)}).")
    return None


def read_records(folder: Path) -> list[Record]:
    return [record for path in sorted(folder.glob("[!.]*.json")) if (record := read_record(path))]


def find_record(folder: Path, recipe: Record) -> Record | None:
    path = folder / f"{record_name(recipe)}.json"
    return read_record(path) if path.exists() else None
