"""Write one small file of each stored format, for all later releases to open.

    python scripts/make_fixtures.py tests/fixtures/vN

Run it once for each new format version, and never over old fixtures. The folder needs a model.py with `small()`.
"""

import signal
import sys
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from dtape_cli import assets
from dtape_cli.api import Adapter
from dtape_cli.cli.app import app


def main() -> None:
    folder = Path(sys.argv[1])

    def dtape(*arguments: object, status: int = 0) -> None:
        result = CliRunner().invoke(app, [*map(str, arguments), "--workdir", str(folder)], catch_exceptions=False)
        assert result.exit_code == status, result.output

    with np.load(assets.SAMPLE) as sample:
        np.savez(folder / "clean.npz", images=sample["images"][:4], labels=sample["labels"][:4])
    dtape("corrupt", folder / "clean.npz", folder / "corrupted", "--corruption", "fog", "--severity", 3)
    (folder / "clean.npz").unlink()
    job = ("--corruption", "contrast", "--limit", 4, "--model", f"{folder / 'model.py'}:small", "--device", "cpu")
    dtape("adapt", *job, "--save-model", folder / "adapted.safetensors")
    dtape("adistance", *job)

    step = Adapter.step
    Adapter.step = lambda *arguments: signal.raise_signal(signal.SIGINT) or step(*arguments)
    dtape("adapt", *job, "--method", "tent", "--batch-size", 2, status=130)


if __name__ == "__main__":
    main()
