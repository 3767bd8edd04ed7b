"""Data flows one way, and so do imports."""

import re

from helpers import ROOT

from dtape_cli.cli.flags import with_flags

LAYERS = [
    "datasets",
    "classifiers",
    "diffusion",
    "cache",
    "methods",
    "adapter",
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


def test_only_the_command_names_flags():
    library = [path for path in (ROOT / "dtape_cli").rglob("*.py") if path.parent.name != "cli"]
    outside_commands = {path.name: re.sub("`dtape [^`]*`", "", path.read_text(encoding="utf-8")) for path in library}
    assert "adapter.py" in outside_commands
    assert [name for name, text in outside_commands.items() if re.search("--[a-z]", text)] == []


def test_the_command_spells_arguments_as_flags():
    message = "Give `mean=[0.5,0.4]`, `std=[1]` or `bit_depth`, not `images`. Run `dtape project`."
    spelt = "Give --mean 0.5,0.4 --std 1 or --bit-depth, not `images`. Run `dtape project`."
    assert with_flags(message, {"--mean", "--std", "--bit-depth"}) == spelt
