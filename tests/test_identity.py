"""Unlike things never share a record, a checkpoint or a row."""

import pytest
from helpers import NOISE

from dtape_cli.methods.tent import Tent
from dtape_cli.user_code import UserCode

NET = """
from torch import nn
{top}
class Net(nn.Linear):
    def __init__(self):
        super().__init__(3072, 10)

    def forward(self, x):
        {inside}
        return super().forward(scale(x).flatten(1))
"""
JOB = ("adapt", *NOISE, "--limit", 10)


def rows(dtape):
    return [row for table in dtape.json("report")["tables"] for row in table["rows"]]


@pytest.mark.parametrize(
    ("top", "inside"),
    [
        ("from scaling import scale", "pass"),
        ("from .scaling import scale", "pass"),
        ("from own_models.scaling import scale", "pass"),
        ("import importlib; scale = importlib.import_module('scal' + 'ing').scale", "pass"),
        ("", "from scaling import scale"),
    ],
)
def test_a_model_is_named_by_the_files_that_it_imports_too(dtape, tmp_path, top, inside):
    package = tmp_path / "own_models"
    package.mkdir()
    (package / "__init__.py").write_text("from .net import Net" if top.startswith("from .") else "")
    (package / "net.py").write_text(NET.format(top=top, inside=inside))
    for seed, expression in enumerate(("+x", "-x")):
        (package / "scaling.py").write_text(f"def scale(x): return {expression}")
        dtape(*JOB, "--model", f"{package / 'net.py'}:Net", "--method", "source", "--seed", seed)
    assert len(rows(dtape)) == 2
    assert not list(package.glob("__pycache__"))


def test_an_import_that_has_not_run_yet_counts_and_a_stranger_does_not(tmp_path):
    (tmp_path / "mine.py").write_text("def later():\n    import rates")
    digests = []
    for name, text in (("rates.py", "a = 1"), ("stranger.py", ""), ("rates.py", "a = 2")):
        (tmp_path / name).write_text(text)
        digests.append(UserCode(f"{tmp_path / 'mine.py'}:later").digest())
    assert digests[0] == digests[1] != digests[2]


def test_versions_of_a_method_get_their_own_rows(dtape, monkeypatch):
    dtape(*JOB, "--method", "tent")
    monkeypatch.setattr(Tent, "version", 2)
    dtape(*JOB, "--method", "tent")
    assert sorted(row["method"] for row in rows(dtape)) == ["tent [version 1]", "tent [version 2]"]


def test_seeds_that_change_nothing_claim_no_spread(dtape):
    for seed in range(3):
        dtape(*JOB, "--method", "bn", "--seed", seed)
    assert rows(dtape)[0]["cells"]["mean"]["spread"] is None
    assert "± 0.0" not in dtape("report").stdout
