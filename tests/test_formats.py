"""What a release stored opens in every later one. Never rewrite these fixtures; add a folder for a new version."""

import json
import shutil

import h5py
import pytest
import torch
from helpers import ROOT, Command, read_csv
from safetensors.torch import load_file, save_file
from test_train import as_tensor, make_quick, stripes

from dtape_cli.api import Adapter, project
from dtape_cli.checkpoints import Format
from dtape_cli.classifiers.loading import load_classifier

JOB = ("adapt", "--corruption", "contrast", "--limit", 4, "--device", "cpu")
INTERRUPTED = (*JOB, "--method", "tent", "--batch-size", 2)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture
def old(tmp_path):
    return Command(shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1"))


@pytest.fixture
def model(old):
    return "--model", f"{old.workdir / 'model.py'}:small"


def test_shards(old, model):
    assert old.json("cache", "verify") == {"intact": 1, "damaged": []}
    assert old.json(*JOB, *model, "--no-project")["segments"][0]["count"] == 4


def test_records(old, tmp_path):
    errors, distances = old.json("report")["tables"]
    assert (errors["rows"][0]["method"], errors["rows"][0]["cells"]["contrast"]["mean"]) == ("dtape", 75.0)
    assert [row["method"] for row in distances["rows"]] == ["corrupted", "projected"]
    assert "Warning" not in old("report", "--html", tmp_path / "page.html").stderr


def test_checkpoint(old, model):
    assert "Resuming after batch 1" in old(*INTERRUPTED, *model).stderr


def test_saved_model(old, model):
    loaded = load_classifier(model[1], old.workdir / "adapted.safetensors")
    assert loaded.model.net[1].running_mean.tolist() == pytest.approx([0.0536, 0.0506, 0.0431], abs=1e-4)


def test_manifest(old):
    (segment,) = old.json("adapt", "--data", old.workdir / "corrupted", "--method", "source")["segments"]
    assert (segment["corruption"], segment["severity"], segment["count"]) == ("fog", 3, 4)


@pytest.fixture
def second(tmp_path):
    """Checkpoints of version 2, and the formats that came with them."""
    return Command(shutil.copytree(ROOT / "tests/fixtures/v2", tmp_path / "v2"))


def test_checkpoint_of_version_2_and_continued_records(second, model):
    assert [row["method"] for row in second.json("report")["tables"][0]["rows"]] == ["tent", "tent, continued"]
    assert "Resuming after batch 1" in second(*INTERRUPTED, *model).stderr


def test_state(second, model, tmp_path):
    state = second.workdir / "tent.state"
    assert "after 2 steps" in second(*INTERRUPTED, *model, "--state", state, "--predictions", tmp_path / "p.csv").stderr
    assert [row["confidence"] for row in read_csv(tmp_path / "p.csv")] == ["0.1612", "0.1749", "0.1786", "0.1769"]
    Format("state", 2).write(state, {})
    assert "format version 2" in second.error(*INTERRUPTED, *model, "--state", state)


def test_small_model_and_its_training(second, monkeypatch):
    folder = second.workdir
    projected = project(as_tensor(stripes(1, seed=1)), diffusion=folder / "diffusion", precision="fp32")
    assert projected[0, 0, 10, :4].tolist() == pytest.approx([0.3333, 0.1451, 0.2392, 0.7451], abs=0.005)
    make_quick(monkeypatch, widths=[4, 4])
    assert (
        "Resuming after step 2" in second("train", folder / "stripes.npy", folder / "training", "--minutes", 0.1).stderr
    )


def test_newer_versions_are_refused_and_left_alone(old, model, monkeypatch):
    refusal = "format version 2, and this dtape reads up to version 1"
    with h5py.File(old.shards[0], "r+") as file:
        file.attrs["format_version"] = 2
    assert refusal in old.error(*JOB, *model) and len(old.shards) == 1

    weights = old.workdir / "newer.safetensors"
    save_file(load_file(old.workdir / "adapted.safetensors"), weights, {"dtape": '{"format_version": 2}'})
    assert refusal in old.error(*INTERRUPTED, *model, "--weights", weights)

    with monkeypatch.context() as stopping:  # which leaves it under the name that this release gives it
        stopping.setattr(Adapter, "step", interrupt)
        old.invoke(*INTERRUPTED, *model)
    (checkpoint,) = (old.workdir / "checkpoints").iterdir()
    Format("checkpoint", 3).write(checkpoint, {"new": torch.zeros(1)})
    assert "format version 3" in old.error(*INTERRUPTED, *model) and checkpoint.exists()

    for path in (old.workdir / "corrupted/manifest.json", next((old.workdir / "runs").glob("dtape*.json"))):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    assert refusal in old.error("adapt", "--data", old.workdir / "corrupted")
    assert refusal in old("report").stderr
