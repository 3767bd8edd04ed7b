"""Files as people save them give the pixels and labels of clean ones, or a message."""

import json
import pickle
import unicodedata

import numpy as np
import pytest
from helpers import read_csv
from PIL import Image

from dtape_cli.datasets.base import Dataset, Shift
from dtape_cli.datasets.names import CIFAR10_CLASSES
from dtape_cli.datasets.opening import open_source
from dtape_cli.errors import UserError


def read(path, size=32):
    return Dataset(open_source(path), size).pixels(Shift())


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x / 255,
        lambda x: (x / 255).astype(np.float16).transpose(0, 3, 1, 2),
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.int64),
        lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
        np.asfortranarray,
        lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], axis=3),
    ],
)
def test_array_forms_give_the_same_pixels(tmp_path, sample, form):
    np.save(tmp_path / "a.npy", form(sample[0][:5]))
    np.savez_compressed(tmp_path / "a.npz", images=form(sample[0][:5]), labels=sample[1][:5, None].astype(float))
    np.testing.assert_array_equal(read((tmp_path / "a.npy").rename(tmp_path / "A.NPY")), sample[0][:5])
    np.testing.assert_array_equal(read(tmp_path / "a.npz"), sample[0][:5])
    assert open_source(tmp_path / "a.npz").labels.tolist() == [0, 1, 2, 3, 4]


def test_grey_arrays_become_rgb(tmp_path, sample):
    for grey in (sample[0][:5, ..., 0], sample[0][:5, None, ..., 0]):
        np.save(tmp_path / "a.npy", grey)
        np.testing.assert_array_equal(read(tmp_path / "a.npy"), sample[0][:5, ..., :1].repeat(3, 3))


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"images": np.linspace(-1, 1, 6144).reshape(2, 32, 32, 3)}, "scale is ambiguous"),
        ({"images": np.full((2, 32, 32, 3), np.nan)}, "NaN"),
        ({"images": np.zeros((32, 32, 3))}, "for one image"),
        ({"images": np.zeros((0, 32, 32, 3))}, "no images"),
        ({"x": np.zeros((2, 32, 32, 3))}, "it has: x"),
        ({"images": np.array([print], object)}, "not a plain array"),
        ({"images": np.zeros((2, 32, 32, 3)), "labels": [1, 2, 3]}, "Give 2"),
        ({"images": np.zeros((2, 32, 32, 3)), "labels": ["cat", "dog"]}, "whole numbers"),
    ],
)
def test_ambiguous_arrays_get_a_message(tmp_path, arrays, words):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=words):
        read(tmp_path / "a.npz")


def test_picture_forms_give_the_same_pixels(tmp_path, sample):
    colour = Image.fromarray(sample[0][0]).quantize(200).convert("RGB")
    grey, rotated = colour.convert("L"), Image.Exif()
    rotated[0x0112] = 6
    colour.save(tmp_path / "1 é猫.PNG")
    colour.convert("RGBA").save(tmp_path / "2.tiff")
    Image.fromarray(sample[0][0]).quantize(200).save(tmp_path / "3.gif")
    colour.rotate(90).save(tmp_path / "4.png", exif=rotated)
    Image.fromarray(np.pad(colour, ((0, 0), (9, 9), (0, 0)), mode="edge")).save(tmp_path / "5.bmp")
    grey.save(tmp_path / "6.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "7.png")
    colour.resize((96, 96), Image.Resampling.BICUBIC).save(tmp_path / "8.JPG", quality=98)
    Image.new("RGBA", (5, 7), (9, 9, 9, 0)).save(tmp_path / "9.png")
    for stray in (".DS_Store", "._1.png", "notes.txt", "Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    pixels = read(tmp_path).astype(int)
    assert len(pixels) == 9
    assert (pixels[:5] == np.asarray(colour)).all()
    assert (pixels[5:7] == np.asarray(grey)[..., None]).all()
    assert np.abs(pixels[7] - np.asarray(colour)).mean() < 3
    assert (pixels[8] == 255).all()


def test_a_broken_picture_is_named(tmp_path, sample):
    Image.fromarray(sample[0][0]).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:500])
    with pytest.raises(UserError, match=r"cut\.png"):
        read(tmp_path)


@pytest.fixture
def score(dtape, tmp_path, sample):
    """Lay the sample out in class folders, where a name is given for the class."""

    def lay_out(names):
        for row, (image, label) in enumerate(zip(sample[0][:30], sample[1], strict=False)):
            if label in names:
                (tmp_path / "photos" / names[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(tmp_path / "photos" / names[label] / f"{row}.png")
        return "adapt", "--data", tmp_path / "photos", "--model", "embedded", "--method", "source"

    return lay_out


@pytest.mark.parametrize(
    "names", [{3: "Cat", 8: "ship"}, {3: "3", 8: "08"}, dict(enumerate("abcdefghij"))], ids=["known", "numbers", "all"]
)
def test_folders_that_are_not_ambiguous_give_labels(dtape, score, names):
    assert dtape.json(*score(names))["mean_error"] == 0


def test_a_folder_that_lacks_classes_never_shifts_labels(dtape, score, tmp_path):
    job, names = score({3: unicodedata.normalize("NFD", "kätze"), 8: "=schiff"}), list(CIFAR10_CLASSES)
    names[3], names[8] = "kätze", "=schiff"
    assert "--classes" in dtape.error(*job)
    assert dtape.json(*job, "--no-labels")["mean_error"] is None
    (tmp_path / "c.txt").write_bytes(("\r\n".join(names) + "\r\n\r\n").encode("utf-8-sig"))
    (tmp_path / "c.json").write_text(json.dumps({"kätze": 3, "=schiff": 8}))
    for file in ("c.txt", "c.json"):
        result = dtape.json(*job, "--classes", tmp_path / file, "--predictions", tmp_path / "p.csv", "--force")
        assert result["mean_error"] == 0
    first = read_csv(tmp_path / "p.csv")[0]
    assert (first["path"], first["class_name"]) == ("./=schiff/18.png", "'=schiff")
    (tmp_path / "c.txt").write_text("kätze\n=schiff\n")
    assert "2 names" in dtape.error(*job, "--classes", tmp_path / "c.txt")


def test_images_beside_class_folders_are_ambiguous(dtape, score, tmp_path, sample):
    job = score({3: "cat"})
    Image.fromarray(sample[0][0]).save(tmp_path / "photos" / "loose.png")
    assert "loose.png" in dtape.error(*job)
    assert dtape.json(*job, "--no-labels")["segments"][0]["count"] == 4


def test_cifar_100_c_needs_a_hundred_classes(dtape, models, tmp_path, sample):
    folder = tmp_path / "CIFAR-100-C"
    folder.mkdir()
    np.save(folder / "fog.npy", sample[0][:15])
    np.save(folder / "labels.npy", np.tile([99, 4, 50], 5))
    job = ("adapt", "--data", folder, "--corruption", "fog", "--method", "bn")
    assert "has 100" in dtape.error(*job)
    assert dtape.json(*job, "--model", f"{models}:hundred")["segments"][0]["count"] == 3


def test_a_pickled_batch_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": Touch()}))
    with pytest.raises(UserError, match="asks to run"):
        open_source(tmp_path)
    assert not (tmp_path / "touched").exists()
