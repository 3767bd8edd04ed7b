"""The files that a user asks of a run."""

from dataclasses import dataclass, field
from pathlib import Path

from dtape_cli.files import Output


@dataclass
class Outputs:
    predictions: Output | None = None
    top_k: int = 1
    to_label: Output | None = None
    model: list[Output] = field(default_factory=list)  # one file, or those of a transformers folder
    restored: Path | None = None
    state: Path | None = None
    force: bool = False
