"""The real DDPM, with real classifiers and images."""

import numpy as np
import pytest
from helpers import NOISE, RESNET20
from PIL import Image

from dtape_cli import assets
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.settings import DDPM

REAL = ("--diffusion", DDPM)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture
def dtape(dtape, engines):
    """Calibrating int8 takes longer than a test's projections, so the workspaces share the result."""
    (dtape.workdir / "engines").symlink_to(engines)
    return dtape


def test_source_and_bn_match_an_independent_implementation(dtape, real_data):
    for method, expected in (("source", 47.27), ("bn", 30.30)):
        result = dtape.json("adapt", "--data", real_data / "CIFAR-10-C", "--model", RESNET20, "--method", method)
        assert result["mean_error"] == pytest.approx(expected, abs=0.1)


def test_projection_lowers_the_error_and_the_a_distance_of_noisy_images(dtape, real_data):
    job = ("--data", real_data / "CIFAR-10-C", "--model", RESNET20, *NOISE, *REAL, "--limit", 100)
    source, bn, ours = (dtape.json("adapt", *job, "--method", name)["mean_error"] for name in ("source", "bn", "dtape"))
    assert ours < 0.6 * bn < bn < source
    (row,) = dtape.json("adistance", *job, "--clean", real_data / "slice_clean.npz")["rows"]
    assert row["projected"] < row["corrupted"] - 0.5


@pytest.mark.parametrize("kind", ["grey", "JPEG"])
def test_projection_helps_grey_and_jpeg_saved_noise(dtape, real_data, tmp_path, kind):
    clean, rng = np.load(real_data / "slice_clean.npz"), np.random.default_rng(0)
    for row, (image, label) in enumerate(zip(clean["images"][:64], clean["labels"], strict=False)):
        values = np.asarray(Image.fromarray(image).convert("L" if kind == "grey" else "RGB"))
        noisy = np.clip(values + rng.normal(0, 25, values.shape), 0, 255).astype(np.uint8)
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(noisy).save(tmp_path / f"photos/{label}/{row}.{'png' if kind == 'grey' else 'jpg'}")
    job = ("adapt", "--data", tmp_path / "photos", "--model", RESNET20, *REAL)
    source, projected = (dtape.json(*job, "--method", name)["mean_error"] for name in ("source", "dda"))
    assert projected < source - 15


def test_the_embedded_classifier_is_accurate_and_the_assets_are_small(real_data, sample):
    test, model = np.load(real_data / "cifar10_test.npz"), load_classifier(assets.EMBEDDED).model
    predicted = np.concatenate([model(x).argmax(1) for x in to_tensor(test["images"]).split(100)])
    assert (predicted == test["labels"]).mean() >= 0.91
    assert np.bincount(sample[1]).tolist() == [20] * 10
    assert assets.SAMPLE.stat().st_size + assets.CLASSIFIER.stat().st_size <= 6e6
