"""Data flows one way, and so do imports."""

import re

from helpers import ROOT

LAYERS = [
    "datasets",
    "classifiers",
    "diffusion",
    "cache",
    "methods",
    "experiment",
    "analysis",
    "api.py",
    "cli",
    "__main__.py",
]


def test_no_import_points_backwards():
    def layer(name):
        return next(
            (number for number, known in enumerate(LAYERS) if known.removesuffix(".py") == name.removesuffix(".py")), -1
        )

    imports = [
        (path.relative_to(ROOT / "dtape_cli").parts[0], imported)
        for path in (ROOT / "dtape_cli").rglob("*.py")
        for imported in re.findall(
            r"^\s*(?:from|import) dtape_cli\.(\w+)", path.read_text(encoding="utf-8"), re.MULTILINE
        )
    ]
    assert ("cli", "experiment") in imports
    assert [(importer, imported) for importer, imported in imports if layer(imported) > layer(importer)] == []
