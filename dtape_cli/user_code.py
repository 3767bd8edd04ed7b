"""Loading a name from one of the user's Python files."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from dtape_cli.digests import file_digest
from dtape_cli.errors import UserError, first_line


def is_file_spec(spec: str) -> bool:
    return spec.rpartition(":")[0].endswith(".py")


def load_from_file(spec: str) -> tuple[Any, str]:
    """What FILE.py:NAME names, and the file's digest."""
    file, _, name = spec.rpartition(":")  # the last colon: a Windows path has one too
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"{file} does not exist. Check the path.")
    digest = file_digest(path)
    module_spec = importlib.util.spec_from_file_location(f"dtape_user_{digest[:16]}", path)
    assert module_spec is not None and module_spec.loader is not None
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    try:
        module_spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"Importing {file} failed ({type(error).__name__}: {first_line(error)}). Mend it.") from error
    if not hasattr(module, name):
        raise UserError(f"{file} defines no '{name}'. Check the name after the colon.")
    return getattr(module, name), digest


def short_spec(spec: str) -> str:
    """For tables: the file's name without its folder."""
    file, _, name = spec.rpartition(":")
    return f"{Path(file).name}:{name}" if is_file_spec(spec) else spec
