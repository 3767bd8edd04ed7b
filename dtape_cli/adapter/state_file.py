"""An adapter's state as a file. docs/formats.md describes it."""

import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from msgspec import convert

from dtape_cli.checkpoints import Format
from dtape_cli.errors import UserError

STATE = Format("state", 1)


@dataclass
class Lineage:
    """Where a state stands among the runs that made it."""

    segments: int = 0  # that the command has played, since each is shuffled by its number
    run: str | None = None  # the one that wrote it
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def write_state(
    path: Path, identity: dict[str, Any], state: dict[str, Any], lineage: Lineage, overwrite: bool = True
) -> None:
    STATE.write(path, {"identity": identity, "lineage": asdict(lineage), "adapter": state}, overwrite)


def read_state(path: Path, identity: dict[str, Any]) -> tuple[dict[str, Any], Lineage]:
    if not path.is_file():
        raise UserError(f"{path} does not exist, or is no file. Check the path.")
    content = STATE.read(path)
    for part, ours in identity.items():
        theirs = content["identity"].get(part)
        if theirs != ours:
            which = f" ({theirs})" if part in ("method", "set of options") else ""
            raise UserError(f"{path} was made with another {part}{which}. Use that one, or start a new state file.")
    return content["adapter"], convert(content["lineage"], Lineage)
