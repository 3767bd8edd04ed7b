"""dtape.toml, as people write it."""

import shutil

import pytest
import torch
from helpers import Command
from PIL import Image

from dtape_cli import assets

JOB = ("adapt", "--corruption", "fog")
CONFIG = "method = 'source'\nlimit = 5\ndata = 'sets/cifar'\nmodel = 'nets/models.py:tiny'\nmean = [0.5, 0.4, 0.3]\n"


@pytest.fixture
def configure(dtape, models, benchmark_folder):
    shutil.copytree(benchmark_folder, dtape.workdir / "sets/cifar")
    shutil.copytree(models.parent, dtape.workdir / "nets")
    return lambda text, encoding="utf-8": (dtape.workdir / "dtape.toml").write_bytes(text.encode(encoding))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CONFIG, "utf-8"),
        (CONFIG, "utf-8-sig"),
        (CONFIG.replace("\n", "\r\n"), "utf-8"),
        (CONFIG.replace("/", "\\"), "utf-8"),
    ],
    ids=["plain", "BOM", "CRLF", "Windows paths"],
)
def test_ordinary_variants_give_the_same_defaults(dtape, configure, text, encoding):
    configure(text, encoding)
    result = dtape.json(*JOB)
    assert (result["method"], result["classifier"], result["segments"][0]["count"]) == ("source", "models.py:tiny", 5)
    assert result["data"] == str(dtape.workdir / "sets/cifar")


@pytest.mark.parametrize(
    ("text", "encoding", "words"),
    [
        ("modle = 'embedded'", "utf-8", "Did you mean 'model'"),
        ("Data = 'x'", "utf-8", "Did you mean 'data'"),
        ('data = "C:\\Users\\me"', "utf-8", "single quotes"),
        ('data = "C:\\new"', "utf-8", "single quotes"),
        ("limit = '5'", "utf-8", "whole number"),
        ("limit = 0", "utf-8", "1 or more"),
        ("[dtape]\nlimit = 5", "utf-8", "top of the file"),
        (CONFIG, "utf-16", "UTF-8"),
    ],
)
def test_mistakes_are_named(dtape, configure, text, encoding, words):
    configure(text, encoding)
    assert words in dtape.error(*JOB)


def test_options_win_and_another_model_does_not_inherit_the_preprocessing(dtape, configure):
    configure(CONFIG)
    assert dtape.json(*JOB, "--limit", 7, "--model", "embedded")["segments"][0]["count"] == 7
    assert dtape.json("report")["tables"][0]["classifier"]["mean"] == [0]


def test_naming_the_same_model_or_other_data_keeps_what_describes_the_model(dtape, configure, tiny_model, tmp_path):
    torch.save(tiny_model.net.state_dict(), dtape.workdir / "own.pt")
    (dtape.workdir / "names.txt").write_text("\n".join("abcdefghij"))
    configure(f"{CONFIG}weights = 'own.pt'\nclasses = 'names.txt'\n")
    (tmp_path / "photos/c").mkdir(parents=True)
    Image.new("RGB", (32, 32)).save(tmp_path / "photos/c/0.png")
    result = dtape.json(
        "adapt", "--data", tmp_path / "photos", "--model", f"{dtape.workdir}/sets/../nets/models.py:tiny"
    )
    assert (result["classifier"], result["class_folders"]) == ("models.py:tiny with own.pt", {"c": 2})


def test_the_fetched_model_is_not_the_default_for_the_users_pictures(dtape, configure):
    configure("data = 'sets/cifar'\nmodel = 'robustbench:Standard'\n")
    assert "needs your classifier" in dtape.error("adapt", "--data", assets.SAMPLE)


@pytest.mark.parametrize("key", ["model", "method"])
def test_a_workspace_that_was_only_found_runs_no_code(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/theirs.py").write_text("open('touched', 'w').close()")
    (tmp_path / "data/dtape.toml").write_text(f"{key} = 'theirs.py:thing'")
    assert "--workdir" in Command("").error("adapt", "--limit", 2)
    assert not (tmp_path / "touched").exists()
    assert "defines no 'thing'" in Command("").error("adapt", "--limit", 2, "--workdir", "data")
