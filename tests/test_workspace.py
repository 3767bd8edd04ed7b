"""dtape.toml, as people write it."""

import shutil

import pytest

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
