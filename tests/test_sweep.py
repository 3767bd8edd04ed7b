"""Several runs in one command, and source images for the methods that use some."""

import json

import numpy as np
import pytest
from helpers import NOISE, python_blocks, save_pictures, torchrun

from dtape_cli.cli.options import MethodOptions
from dtape_cli.cli.parsing import parse_method_options


@pytest.fixture
def job(models):
    return "adapt", *NOISE, "--limit", 30, "--batch-size", 10, "--model", f"{models}:tiny"


def by_run(document):
    return {(run["label"], run["seed"]): run["segments"] for run in document["runs"]}


def test_every_combination_runs_once_and_as_it_would_alone(dtape, job):
    sweep = (*job, "--method", "bn", "--method", "tent", "--method", "dda", "--sampler", "blur", "--seeds", 2)
    first = dtape.json(*sweep, "--option", "lr=0.1,1e-3")
    labels = ["bn", "tent(lr=0.1)", "tent", "dda"]
    assert list(by_run(first)) == [(label, seed) for label in labels for seed in (0, 1)]
    assert by_run(first)["bn", 0] != by_run(first)["bn", 1]
    assert by_run(first)["dda", 0][0]["error"] == by_run(first)["dda", 1][0]["error"]  # the same pictures

    alone = dtape.sibling("alone").json(*job, "--method", "tent", "--lr", 0.1, "--seed", 1, "--shuffle")
    assert alone.keys() == first["runs"][3].keys() and alone["segments"] == first["runs"][3]["segments"]
    second = dtape.json(*sweep, "--option", "lr=0.1,1e-3,0.2")
    assert (first["ran"], second["ran"], second["skipped"]) == (8, 2, 8)
    assert by_run(first).items() <= by_run(second).items()
    assert "±" in dtape(*sweep).stdout


def test_shards_and_ranks_split_the_runs_and_their_projections(dtape, job):
    sweep = (*job, "--method", "bn", "--method", "tent", "--method", "dda", "--method", "bn-ensemble")
    arrays, ranks = dtape.sibling("arrays"), dtape.sibling("ranks")
    whole = by_run(dtape.json(*sweep))
    shares = [by_run(arrays.json(*sweep, "--shard", f"{number}/3")) for number in range(3)]
    assert list(map(len, shares)) == [2, 1, 1] and shares[0] | shares[1] | shares[2] == whole
    together = json.loads(ranks.spawn(*sweep, "--json", launcher=torchrun()).stdout)
    assert list(by_run(together)) == list(whole) and together["ran"] == 4
    assert ranks.json("cache", "list")["recipes"][0]["images"] == 30


@pytest.mark.parametrize(
    ("text", "values"),
    [("1e-3,2", [1e-3, 2]), ("True, false", [True, False]), ("adam,sgd", ["adam", "sgd"]), ('"a,b"', ["a,b"]),
     ("[1,2]", [[1, 2]]), ("", [""])],
)  # fmt: skip
def test_lists_of_values(text, values):
    assert parse_method_options(MethodOptions(option=[f"key={text}"])) == {"key": values}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--method", "bn", "--method", "tent", "--option", "momentum=0.9"), "Unknown option of the method bn"),
        (("--method", "bn", "--method", "tent", "--sampler", "blur"), "uses no projections"),
        (("--method", "tent", "--option", "optimiser=adam,lion"), "Unknown optimiser 'lion'"),
        (("--method", "tent", "--clean", "embedded"), "such as eata or rmt"),
    ],
)
def test_mistakes_are_found_before_any_run(dtape, job, arguments, words):
    assert words in dtape.error(*job, *arguments)
    assert not list(dtape.workdir.glob("runs/*.json"))


def test_several_runs_share_no_result_file(dtape, job, tmp_path):
    assert "one run" in dtape.error(*job, "--seeds", 2, "--predictions", tmp_path / "out.csv")


def test_reproduce_takes_further_methods(dtape, models, tmp_path):
    (tmp_path / "mine.py").write_text(python_blocks("adding-a-method.md")[0])
    further = ("--method", "sar", "--method", f"{tmp_path / 'mine.py'}:Distil")
    tables = dtape.json("reproduce", *NOISE, "--limit", 4, "--model", f"{models}:tiny", *further)["tables"]
    for table in tables[:2]:
        assert {"sar", "mine.py:Distil", "cotta"} <= {row["method"] for row in table["rows"]}


def test_rows_say_that_they_used_source_images(dtape, job, sample, tmp_path):
    names = [f"{label}/{number}.png" for number, label in enumerate(sample[1])]
    clean = save_pictures(tmp_path / "train", sample[0][:, ::-1], names)
    methods = ("--method", "eata", "--method", "rmt", "--method", "bn", "--option", "warm_up=64")
    dtape(*job, *methods)
    assert dtape.json(*job, *methods, "--clean", clean)["skipped"] == 1
    rows = [row["method"] for row in dtape.json("report")["tables"][0]["rows"]]
    assert rows == ["bn", "eata", "eata, with source images", "rmt(warm_up=64)", "rmt(warm_up=64), with source images"]


def test_the_scored_pictures_are_no_source_images(dtape, job, sample, tmp_path):
    twins = tmp_path / "twins.npz"
    np.savez(twins, images=sample[0][::-1], labels=sample[1][::-1])
    assert "pictures that are scored" in dtape.error(*job, "--method", "rmt", "--clean", twins)
    plain = ("adapt", "--data", twins, "--model", "embedded", "--method", "eata")
    assert "pictures that are scored" in dtape.error(*plain, "--clean", twins)
    with (dtape.workdir / "dtape.toml").open("a") as config:
        config.write(f"clean = '{twins}'\n")
    assert dtape.json(*job, "--method", "eata")["label"] == "eata"
