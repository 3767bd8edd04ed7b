"""`dtape corrupt` and its corruptions."""

import numpy as np
import pytest
from helpers import NOISE, RESNET20, SHARED, TWO
from PIL import Image

from dtape_cli import assets
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.datasets.names import ALL_CORRUPTIONS
from dtape_cli.devices import to_tensor

DETERMINISTIC = [
    "defocus_blur",
    "zoom_blur",
    "brightness",
    "contrast",
    "pixelate",
    "jpeg_compression",
    "gaussian_blur",
    "saturate",
]
# ResNet-20's error on the first 2,000 test images at severity 5, from the benchmark's own generator.
SOURCE_ERRORS = "75.4 69.3 76.2 40.6 54.9 39.3 39.3 30.3 45.8 33.1 13.3 73.7 29.6 60.3 29.4 64.7 59.0 29.3 14.7"


@pytest.mark.parametrize("name", ALL_CORRUPTIONS)
def test_seeded_and_a_longer_set_extends_a_shorter(sample, name):
    whole = corrupt(sample[0][:110], name, 3)
    np.testing.assert_array_equal(corrupt(sample[0][:7], name, 3), whole[:7])
    assert (corrupt(sample[0][:7], name, 3, seed=1) == whole[:7]).all() == (name in DETERMINISTIC)
    assert corrupt(sample[0][:1, :21, :21], name, 5).shape == (1, 21, 21, 3)


@pytest.mark.parametrize("name", ALL_CORRUPTIONS)
def test_every_severity_matches_the_benchmarks_generator(real_data, name):
    clean = np.load(real_data / "slice_clean.npz")["images"]
    for severity, official in enumerate(np.split(np.load(real_data / f"CIFAR-10-C/{name}.npy").astype(int), 5), 1):
        ours = corrupt(clean, name, severity).astype(int)
        assert np.abs(ours - clean).mean() == pytest.approx(np.abs(official - clean).mean(), rel=0.08)
        assert name not in DETERMINISTIC or np.abs(ours - official).max() <= 1


@pytest.mark.parametrize("name", ALL_CORRUPTIONS)
def test_large_images_match_imagenet_c(real_photos, name):
    clean = real_photos[0][:4]
    for severity in range(1, 6):
        files = sorted((SHARED / f"ImageNet-C/{name}/{severity}").glob("*/*"), key=lambda path: path.name)
        official = np.stack([Image.open(path) for path in files]).astype(int)
        ours = corrupt(clean, name, severity).astype(int)
        if name in DETERMINISTIC:
            assert np.abs(ours - official).mean() < 1
        else:  # four images make few draws
            spread = {"frost": 0.5, "fog": 0.2, "elastic_transform": 0.2, "spatter": 0.2}.get(name, 0.05)
            assert np.abs(ours - clean).mean() == pytest.approx(np.abs(official - clean).mean(), rel=spread)


def test_a_further_corruption_joins_a_set(dtape, tmp_path):
    job = ("corrupt", assets.SAMPLE, tmp_path / "out", "--limit", 10, "--severity", 5)
    dtape(*job, *NOISE)
    dtape(*job, "--corruption", "fog")
    assert len(dtape.json("adapt", "--data", tmp_path / "out", "--method", "source")["segments"]) == 2


def test_random_corruptions_are_as_hard_as_the_benchmarks(real_data):
    test, model = np.load(real_data / "cifar10_test.npz"), load_classifier(RESNET20).model
    clean, labels = test["images"][:2000], test["labels"][:2000]
    for name, expected in zip(ALL_CORRUPTIONS, map(float, SOURCE_ERRORS.split()), strict=True):
        if name not in DETERMINISTIC:
            predicted = np.concatenate([model(x).argmax(1) for x in to_tensor(corrupt(clean, name, 5)).split(50)])
            assert 100 * (predicted != labels).mean() == pytest.approx(expected, abs=8 if name == "frost" else 4), name


def test_readers_honour_the_manifest(dtape, tmp_path, sample):
    out = tmp_path / "out"
    dtape("corrupt", assets.SAMPLE, out, *TWO, "--severity", 4, "--severity", 2, "--limit", 25, "--seed", 3)
    np.testing.assert_array_equal(np.load(out / "fog.npy")[25:], corrupt(sample[0][:25], "fog", 4, seed=3))
    segments = dtape.json("adapt", "--data", out, "--method", "source")["segments"]
    assert [(s["corruption"], s["severity"], s["count"]) for s in segments] == [
        ("gaussian_noise", 4, 25),
        ("fog", 4, 25),
    ]
    assert "only 2, 4" in dtape.error("adapt", "--data", out, "--severity", 5)
    assert len(dtape.json("adistance", "--data", out, *NOISE)["rows"]) == 1  # it finds the clean images


def test_a_source_sorted_by_class_is_still_streamed_mixed(dtape, tmp_path, sample):
    order = sample[1].argsort()
    np.savez(tmp_path / "sorted.npz", images=sample[0][order], labels=sample[1][order])
    dtape(
        "corrupt",
        tmp_path / "sorted.npz",
        tmp_path / "out",
        "--corruption",
        "brightness",
        "--severity",
        1,
        "--limit",
        120,
    )
    assert dtape.json("adapt", "--data", tmp_path / "out", "--method", "bn", "--batch-size", 40)["mean_error"] < 15


def test_nothing_is_overwritten_unasked_and_force_deletes_only_what_it_writes(dtape, tmp_path):
    job = ("corrupt", assets.SAMPLE, tmp_path / "out", "--limit", 5)
    dtape(*job, *TWO)
    (tmp_path / "out/notes.txt").write_text("mine")
    before = (tmp_path / "out/gaussian_noise.npy").read_bytes()
    assert "--force" in dtape.error(*job, *NOISE, "--seed", 1)
    assert (tmp_path / "out/gaussian_noise.npy").read_bytes() == before
    dtape(*job, *NOISE, "--seed", 1, "--force")
    assert (tmp_path / "out/gaussian_noise.npy").read_bytes() != before
    assert (tmp_path / "out/fog.npy").exists() and (tmp_path / "out/notes.txt").exists()
    assert "has no corruption fog" in dtape.error("adapt", "--data", tmp_path / "out", "--corruption", "fog")
    assert "--force" in dtape.error(*job, *TWO, "--seed", 1)  # the old fog is never taken for the new
    dtape(*job, *TWO, "--seed", 1, "--force")
    clean = np.load(tmp_path / "out/clean.npz")["images"]
    np.testing.assert_array_equal(np.load(tmp_path / "out/fog.npy")[:5], corrupt(clean, "fog", 1, seed=1))
    assert "inside" in dtape.error("corrupt", tmp_path / "out/clean.npz", tmp_path / "out", "--force")
