"""`dtape adapt`: its streams, records, outputs and refusals."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import NOISE, TWO, cheap, python_blocks, read_csv

from dtape_cli.adapter.health import Health
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.method_names import METHODS

SPY = """
import json, torch
from dtape_cli.methods import Method

class Spy(Method):
    def __init__(self, model, log=""):
        super().__init__(model)
        self.log, self.step = log, 0

    def forward(self, x, views):
        self.step += 1
        with open(self.log, "a") as file:
            print(json.dumps({"step": self.step, "ids": (x[:, :, 0, 0] * 255).round().int().tolist()}), file=file)
        return torch.eye(10)[(x[:, 2, 0, 0] * 255).round().long() % 10]
"""
STUCK = """
from dtape_cli.methods import Method

class Stuck(Method):
    def forward(self, x, views):
        return self.model(x)[:1].expand(len(x), -1)
"""


@pytest.fixture
def spy(dtape, tmp_path):
    """Runs a method that logs what it is shown, on images whose colour is (corruption, severity, row)."""
    folder = tmp_path / "coded"
    folder.mkdir()
    for code, name in enumerate(("gaussian_noise", "fog", "snow")):
        colours = np.array([(code, severity, row) for severity in range(1, 6) for row in range(40)], np.uint8)
        np.save(folder / f"{name}.npy", np.broadcast_to(colours[:, None, None], (200, 32, 32, 3)))
    np.save(folder / "labels.npy", np.arange(200) % 10)
    (tmp_path / "spy.py").write_text(SPY)

    def run(*arguments):
        log = tmp_path / "log"
        log.write_text("")
        method = ("--method", f"{tmp_path / 'spy.py'}:Spy", "--option", f"log={log}")
        result = dtape.json("adapt", "--data", folder, *TWO, "--corruption", "snow", *method, *arguments)
        assert result["mean_error"] == 0  # each prediction went back to its own image
        return [json.loads(line) for line in log.read_text().splitlines()]

    return run


def column(batches, channel):
    return [[colour[channel] for colour in batch["ids"]] for batch in batches]


def test_sudden_and_gradual_keep_file_order(spy):
    assert [batch["ids"] for batch in spy()] == [[[code, 5, row] for row in range(40)] for code in range(3)]
    assert [levels[0] for levels in column(spy("--setting", "gradual"), 1)] == [1, 2, 3, 4, 5, 4, 3, 2, 1] * 3


def test_only_reset_starts_afresh_and_before_each_corruption(spy):
    assert [batch["step"] for batch in spy("--batch-size", 20, "--rounds", 2)] == list(range(1, 13))
    assert [batch["step"] for batch in spy("--setting", "reset", "--severity", 4, "--severity", 5)] == [1, 2] * 3


def test_mixed_correlated_and_shuffled_orders(spy):
    assert all(set(codes) == {0, 1, 2} for codes in column(spy("--setting", "mixed", "--batch-size", 40), 0))
    classes = [row % 10 for row in column(spy("--setting", "correlated"), 2)[0]]
    assert classes == sorted(classes)
    orders = [[codes[0] for codes in column(spy("--order", "shuffled", "--seed", seed), 0)] for seed in (0, 0, 3)]
    assert orders[0] == orders[1] != orders[2] and sorted(orders[2]) == [0, 1, 2]


def test_a_last_image_joins_the_batch_before(spy):
    assert [len(batch["ids"]) for batch in spy("--batch-size", 13)] == [13, 13, 14] * 3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model", ["tiny", "grouped", "Viewing"])
def test_every_method_runs_on_every_kind_of_model_and_repeats_itself(dtape, models, tmp_path, method, model):
    job = ("adapt", *NOISE, "--limit", 3, *cheap(method), "--model", f"{models}:{model}")
    for name in ("a.csv", "b.csv"):
        dtape(*job, "--batch-size", 1 if model == "Viewing" else 200, "--predictions", tmp_path / name)
    assert len(read_csv(tmp_path / "a.csv")) == 3
    assert read_csv(tmp_path / "a.csv") == read_csv(tmp_path / "b.csv")


def test_the_record_says_what_produced_it(dtape, models):
    job = ("--setting", "gradual", "--limit", 8, "--batch-size", 4, "--no-averaging", "--model", f"{models}:talkative")
    result = dtape.json("adapt", *NOISE, *job)
    errors = [segment["error"] for segment in result["segments"]]
    assert result["mean_error"] == pytest.approx(np.mean(errors)) and result["mean_error_at_5"] == errors[4]
    record = json.loads(Path(result["record"]).read_text())
    assert np.reshape(record["batches"]["error"], (9, 2)).mean(1).tolist() == errors
    assert record["method"]["options"]["averaging"] is False
    assert record["environment"]["versions"]["torch"] in torch.__version__
    assert {
        len(record["stream"]["digest"]),
        len(record["classifier"]["digest"]),
        len(record["projection"]["denoiser"]),
    } == {64}


@pytest.fixture
def noisy(tmp_path, sample):
    np.savez(tmp_path / "noisy.npz", images=corrupt(sample[0], "gaussian_noise", 5), labels=sample[1])
    return "--data", tmp_path / "noisy.npz", "--model", "embedded"


@pytest.mark.parametrize("method", ["bn", "dtape", "dtape-plus"])
def test_a_saved_model_run_frozen_does_as_well_as_bn(dtape, noisy, tmp_path, method):
    dtape("adapt", *noisy, *cheap(method), "--save-model", tmp_path / "adapted.pt")
    frozen = dtape.json("adapt", *noisy, "--method", "source", "--weights", tmp_path / "adapted.pt")["mean_error"]
    bn, source = (dtape.json("adapt", *noisy, "--method", name)["mean_error"] for name in ("bn", "source"))
    assert frozen <= bn + 1 < source - 15


@pytest.mark.parametrize("count", [1, 7, 101])
@pytest.mark.parametrize("method", ["bn", "dtape"])
def test_tiny_sets_and_last_batches_are_sound(dtape, tmp_path, sample, count, method):
    np.savez(tmp_path / "few.npz", images=sample[0][1 : count + 1], labels=sample[1][1 : count + 1])
    job = ("--data", tmp_path / "few.npz", "--model", "embedded", "--batch-size", 100)
    assert dtape.json("adapt", *job, *cheap(method))["mean_error"] < 15


def test_data_sorted_by_class_is_shuffled_before_the_limit(dtape, tmp_path, sample):
    order = sample[1].argsort()
    np.savez(tmp_path / "sorted.npz", images=sample[0][order], labels=sample[1][order])
    job = (
        "adapt",
        "--data",
        tmp_path / "sorted.npz",
        "--model",
        "embedded",
        "--method",
        "bn",
        "--limit",
        80,
        "--batch-size",
        40,
    )
    assert dtape.json(*job, "--predictions", tmp_path / "p.csv")["mean_error"] < 15
    assert dtape.json(*job, "--no-shuffle")["mean_error"] > 40
    rows = [int(row["index"]) for row in read_csv(tmp_path / "p.csv")]
    assert rows == sorted(rows) and len(set(sample[1][order][rows])) == 10


def test_a_collapse_is_reported(dtape, noisy):
    job = ("adapt", *noisy, "--method", "tent", "--batch-size", 20, "--rounds", 3)
    assert "collapsed" in dtape(*job, "--lr", 1).stderr
    assert dtape.json(*job)["health"]["collapsed"] is False


def test_a_collapse_in_a_small_set_is_reported_and_a_lopsided_set_is_not_one(dtape, tmp_path, sample):
    (tmp_path / "stuck.py").write_text(STUCK)
    assert (
        "collapsed"
        in dtape(
            "adapt", "--corruption", "brightness", "--limit", 30, "--method", f"{tmp_path / 'stuck.py'}:Stuck"
        ).stderr
    )
    np.save(tmp_path / "ships.npy", sample[0][sample[1] == 8])
    job = ("adapt", "--data", tmp_path / "ships.npy", "--model", "embedded", "--method", "plus-direct")
    assert dtape.json(*job)["health"]["collapsed"] is False


def test_a_benchmark_of_the_users_own_classes_gets_the_guarded_default(dtape, models, tmp_path, sample):
    np.savez(tmp_path / "own.npz", images=sample[0][:6], labels=np.arange(6) % 3)
    dtape("corrupt", tmp_path / "own.npz", tmp_path / "own-c", *NOISE, "--severity", 5)
    dtape("project", "--data", tmp_path / "own-c")
    result = dtape("adapt", "--data", tmp_path / "own-c", "--model", f"{models}:three", "--no-project")
    assert "dtape-plus" in result.stdout and "paper" not in result.stdout


def test_health_by_hand():
    health = Health(classes=5)
    health.observe([0, 0, 1, 1], [0, 2, 3, 4])
    assert (health.agreement, health.spread) == (25, pytest.approx(2))


def test_the_documented_method_runs_and_learns(dtape, noisy, tmp_path):
    (tmp_path / "mine.py").write_text(python_blocks("adding-a-method.md")[0])
    job = ("adapt", *noisy, "--method", f"{tmp_path / 'mine.py'}:Distil", "--sampler", "blur", "--batch-size", 50)
    learning, still = (dtape.json(*job, "--lr", rate)["mean_error"] for rate in (0.01, 0))
    assert still != learning < dtape.json("adapt", *noisy, "--method", "source")["mean_error"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--corruption", "gausian_noise"), "Did you mean 'gaussian_noise'"),
        (("--severity", 6), "no severity 6"),
        (("--setting", "suden"), "Did you mean 'sudden'"),
        (("--setting", "gradual", "--severity", 3), "Leave out --severity"),
        (("--method", "dtap"), "Did you mean 'dtape'"),
        (("--method", "bn", "--lr", 0.1), "option of the method bn"),
        (("--lr", -1), "lr is -1"),
        (("--option", "momentum=much"), "like its default"),
        (("--sampler", "fast", "--steps", 5), "has no --steps"),
        (("--alpha", 2), "out of range"),
        (("--setting", "reset", "--setting", "mixed"), "--setting is given more than once"),
        (("--lr", 0.1, "--option", "lr=0.2"), "lr is given twice"),
        (("--method", "tent", "--sampler", "paper"), "uses no projections"),
        (("--method", "tent", "--gallery"), "Leave out --gallery"),
        (("--method", "dtape-plus", "--level", 0.2), "Add --sampler"),
        (("--setting", "mixed", "--no-shuffle"), "Leave out --no-shuffle"),
        (("--interpolation", "cubic"), "Did you mean 'bicubic'"),
        (("--sampler", "ilvr", "--start", 1000), "last timestep is 999"),
        (("--precision", "fp8"), "Unknown precision"),
        (("--device", "cuda:99"), "--device cpu"),
        (("--data", "nowhere"), "does not exist"),
        (("--diffusion", "nowhere"), "no diffusion model"),
        (("--model", "{models}:three"), "has 3 classes"),
        (("--model", "{models}:hundred"), "has 100 classes"),
        (("--model", "{models}:probabilities"), "softmax"),
        (("--model", "{models}:scripted"), "TorchScript"),
        (("--model", "{models}:nothing"), "torch.nn.Module"),
        (("--model", "{models}:absent"), "defines no 'absent'"),
        (("--model", "resnet50"), "timm:NAME"),
        (("--model", "robustbench:Standard"), "dtape fetch"),
        (("--mean", "123,116,103"), "[0, 1]"),
        (("--size", 64, "--method", "dtape"), "--diffusion"),
        (("--setting", "correlated", "--no-labels"), "needs labels"),
        (("--predictions", "{models}"), "--force"),
    ],
)
def test_bad_input_gets_one_message_with_the_mend(dtape, models, arguments, words):
    assert words in dtape.error("adapt", "--limit", 4, *(str(a).format(models=models) for a in arguments))


def test_plain_data_needs_a_model_and_has_no_corruptions(dtape, noisy):
    assert "--model" in dtape.error("adapt", *noisy[:2])
    assert "dtape corrupt" in dtape.error("adapt", *noisy, *NOISE)
    assert "dtape corrupt" in dtape.error("adapt", *noisy, "--setting", "gradual")


def test_default_methods(dtape, noisy):
    assert dtape.json("adapt", *NOISE, "--limit", 4)["method"] == "dtape"
    assert dtape.json("adapt", *noisy, "--limit", 4)["method"] == "dtape-plus"
    assert dtape.json("adapt", *NOISE, "--limit", 4, "--setting", "correlated")["method"] == "dtape-plus"
    assert "sampler: none; method: plus-direct" in dtape("adapt", *noisy, "--limit", 4, "--size", 48).stderr


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:9999]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: np.save(path, np.zeros((200, 3072), np.uint8)), "(200, 3072)"),
        (lambda path: np.save(path, np.zeros((150, 32, 32, 3), np.uint8)), "5 severities of 40"),
    ],
)
def test_a_spoilt_benchmark_file_is_named_before_any_work(dtape, benchmark_folder, tmp_path, spoil, words):
    folder = shutil.copytree(benchmark_folder, tmp_path / "copy")
    spoil(folder / "fog.npy")
    message = dtape.error("adapt", "--data", folder, *TWO)
    assert "fog.npy" in message and words in message
    assert not dtape.shards


def test_help_has_examples_and_imports_nothing_heavy(dtape):
    imported = dtape.spawn("--help", launcher=("-X", "importtime", "-m", "dtape_cli")).stderr
    assert "typer" in imported and "torch" not in imported and "numpy" not in imported
    verbs = ["demo", "project", "adapt", "adistance", "report", "reproduce", "corrupt", "fetch"]
    for verb in verbs + [f"cache {action}" for action in ("list", "verify", "export", "prune")]:
        assert f"  dtape {verb}" in dtape(*verb.split(), "--help").stdout
