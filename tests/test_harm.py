"""The default does no harm, and a saved model is never worse than the source. benchmarks/harm has many more tasks."""

import numpy as np
import pytest
import torch
from helpers import cheap
from safetensors.torch import load_file

from benchmarks.harm.scoring import save_model, score
from benchmarks.harm.tasks import Task
from dtape_cli import assets
from dtape_cli.datasets.corruptions import corrupt


@pytest.mark.parametrize(
    ("task", "parts"),
    [
        (Task("brightness", count=100), {"frozen model"}),
        (Task("brightness", "dim", count=100), {"batch statistics"}),
        (Task("brightness", norm="none", share=0.8, count=60), {"frozen model"}),
        (Task("grain", share=0.85, count=60), {"frozen model"}),
        (Task("direction", smoothing=0.25, count=100), {"frozen model"}),
        (Task("digits", "heavy noise", head="flat", count=100), {"batch statistics"}),
    ],
    ids=str,
)
def test_tasks_unlike_cifar_10(dtape, tmp_path, sample, task, parts):
    model = save_model(task, task.model(sample[0][:100], seed=1), tmp_path)
    stream = task.stream(sample[0][100:], seed=1)
    found = score(*model, *stream, task.drift == "clean", tmp_path, dtape.workdir, cheap("dtape-plus"))
    assert found.is_harmless, found
    assert parts <= found.parts.keys()
    assert task.cue != "digits" or not found.parts.get("mirror")


def test_the_terminal_says_which_parts_were_in_use(dtape, tmp_path, sample):
    np.save(tmp_path / "blurred.npy", corrupt(sample[0], "gaussian_blur", 5))
    job = ("adapt", "--model", "embedded", "--method", "plus-direct", "--data")
    assert "kept your model as it is" in " ".join(dtape(*job, assets.SAMPLE).stdout.split())
    said = " ".join(dtape(*job, tmp_path / "blurred.npy").stdout.split())
    assert "took the normalisation statistics from your pictures, evened out their contrast" in said
    assert "batch statistics 100%" in dtape(*job, "embedded", "--corruption", "gaussian_blur").stdout


def has_the_source_weights(path):
    source = load_file(assets.CLASSIFIER)
    return all(torch.equal(value, source[key].to(value.dtype)) for key, value in load_file(path).items())


@pytest.mark.parametrize("method", ["source", "bn", "tent", "dtape", "dda", "plus-direct"])
@pytest.mark.parametrize("labels", [(), ("--no-labels",)], ids=["labelled", "unlabelled"])
def test_no_method_saves_the_statistics_of_two_classes(dtape, tmp_path, sample, method, labels):
    pets = np.isin(sample[1], (3, 5))
    np.savez(tmp_path / "pets.npz", images=sample[0][pets], labels=sample[1][pets])
    job = ("adapt", "--data", tmp_path / "pets.npz", "--model", "embedded", *cheap(method), *labels)
    saved = dtape.json(*job, "--save-model", tmp_path / "saved")["saved_model"]
    assert saved["weights"] == "source" and has_the_source_weights(tmp_path / "saved")
    assert method not in ("source", "plus-direct") or saved["agreement"] == 100


def test_without_labels_a_model_that_helps_is_saved_and_a_collapsed_one_is_not(dtape, tmp_path, sample):
    np.save(tmp_path / "noisy.npy", corrupt(sample[0], "gaussian_noise", 5))
    job = ("adapt", "--data", tmp_path / "noisy.npy", "--model", "embedded", "--method", "tent", "--save-model")
    saved = dtape.json(*job, tmp_path / "sound")["saved_model"]
    assert saved["weights"] == "adapted" and saved["agreement"] > 90
    assert (
        "since the run collapsed"
        in dtape(*job, tmp_path / "collapsed", "--lr", 1, "--batch-size", 20, "--rounds", 3).stdout
    )
    assert has_the_source_weights(tmp_path / "collapsed") and not has_the_source_weights(tmp_path / "sound")
