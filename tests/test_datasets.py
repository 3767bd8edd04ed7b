"""Files as people save them give the pixels and labels of clean ones, or a message."""

import json
import pickle
import unicodedata

import cv2
import numpy as np
import pytest
from helpers import all_pixels, read_csv
from PIL import Image

from dtape_cli.datasets.class_names import read_class_names
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.names import CIFAR10_CLASSES
from dtape_cli.datasets.opening import open_source
from dtape_cli.errors import UserError


def read(path, size=32):
    return all_pixels(Dataset(open_source(path), size))


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x / 255,
        lambda x: (x / 255).astype(np.float16).transpose(0, 3, 1, 2),
        lambda x: x.astype(np.float32),
        lambda x: x.astype(np.int64),
        lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
        lambda x: (x * (4095 / 255)).round().astype(np.uint16),
        lambda x: (x * (1023 / 255)).round().astype(np.int32),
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
        ({"scans": np.zeros((2, 32, 32, 3))}, "it has: scans"),
        ({"images": np.zeros((2, 32, 32, 3)), "digit": [1, 2]}, "'digit'"),
        ({"images": np.zeros((2, 32, 32, 3)), "y": [1, 2], "target": [2, 1]}, "y and target"),
        ({"images": np.arange(8192).reshape(2, 32, 32, 4).astype(np.uint8)}, "fourth channel"),
        ({"images": np.full((2, 32, 32, 3), 1100, np.uint16)}, "`bit_depth`"),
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


@pytest.mark.parametrize(
    "keys", [("images", "label"), ("x", "y"), ("data", "targets"), ("x_test", "y_test"), ("test_images", "test_labels")]
)
def test_usual_array_names_and_one_hot_labels(tmp_path, sample, keys):
    others = {"x_train": sample[0][5:9], "y_train": sample[1][5:9]} if keys[0] == "x_test" else {}
    np.savez(tmp_path / "a.npz", **{keys[0]: sample[0][:5], keys[1]: np.eye(10)[sample[1][:5]]}, **others)
    np.testing.assert_array_equal(read(tmp_path / "a.npz"), sample[0][:5])
    assert open_source(tmp_path / "a.npz").labels.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("suffix", "kind", "white", "is_grey"),
    [
        ("png", np.uint16, 4095, True),
        ("png", np.uint16, 4095, False),
        ("tiff", np.uint16, 16383, False),
        ("tiff", np.int32, 255, True),
        ("tiff", np.float32, 255, True),
        ("tiff", np.float32, 1, True),
    ],
)
def test_bit_depth_comes_from_the_whole_set(tmp_path, sample, suffix, kind, white, is_grey):
    bright = sample[0][0, ..., 0] if is_grey else sample[0][0]
    expected = np.stack([np.maximum(bright, 200), bright // 200])  # the second is nearly black
    for number, image in enumerate(expected):
        values = image * (white / 255)
        values = values if kind is np.float32 else values.round()
        cv2.imwrite(tmp_path / f"{number}.{suffix}", (values if is_grey else values[..., ::-1]).astype(kind))
    np.testing.assert_array_equal(read(tmp_path), expected[..., None].repeat(3, 3) if is_grey else expected)


def test_a_given_bit_depth_settles_dark_pictures(tmp_path):
    Image.fromarray(np.full((32, 32), 1028, np.uint16)).save(tmp_path / "dark.png")
    assert (all_pixels(Dataset(open_source(tmp_path, bit_depth=16), 32)) == 4).all()


def test_a_stack_of_pages_is_refused(tmp_path, sample):
    first, *others = map(Image.fromarray, sample[0][:3])
    first.save(tmp_path / "stack.tif", save_all=True, append_images=others)
    with pytest.raises(UserError, match=r"stack\.tif holds 3 pages"):
        read(tmp_path)


def test_jpegs_as_cameras_spoil_them_give_the_same_pixels(tmp_path, sample):
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 3, "camera"
    Image.fromarray(sample[0][0]).save(tmp_path / "a.jpg", exif=exif)
    content = (tmp_path / "a.jpg").read_bytes()
    mistyped = content.replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")  # a resolution that is text
    assert mistyped != content
    (tmp_path / "b.jpg").write_bytes(mistyped)
    (tmp_path / "c.jpg").write_bytes(content[:-2])
    assert (read(tmp_path) == np.asarray(Image.open(tmp_path / "a.jpg"))[::-1, ::-1]).all()
    (tmp_path / "c.jpg").write_bytes(content[:-60])
    with pytest.raises(UserError, match=r"c\.jpg"):
        read(tmp_path)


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
    "names",
    [{3: "Cat", 8: "ship"}, {3: "3", 8: "08"}, {3: "cat/a", 8: "ship/b"}, {3: "5/cat", 8: "5/ship"}],
    ids=["known", "numbers", "nested", "grouped"],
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


def test_a_model_with_names_never_falls_back_to_sorted_order(dtape, score):
    assert "'a' is not in the classifier's own names" in dtape.error(*score(dict(enumerate("abcdefghij"))))


def test_sorted_order_is_shown_and_passes_over_folders_without_pictures(dtape, score, models, tmp_path):
    job = (*score({0: "b", 1: "a", 2: "c"})[:3], "--method", "source", "--model", f"{models}:three")
    (tmp_path / "photos/annotations").mkdir()
    assert "by sorted order: a = 0, b = 1, c = 2" in dtape(*job).stderr
    assert dtape.json(*job)["class_folders"] == {"a": 0, "b": 1, "c": 2}
    dtape("corrupt", tmp_path / "photos", tmp_path / "part", "--limit", 1, "--corruption", "fog")
    assert dtape.json(*job[:2], tmp_path / "part", *job[3:])["class_folders"] == {"a": 0, "b": 1, "c": 2}
    (tmp_path / "photos/d").symlink_to(tmp_path / "unplugged")
    assert "link to nothing" in dtape.error(*job)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({0: "0/x", 1: "1/x", 2: "2/y"}, "only hold other folders"),
        ({0: "train", 1: "val", 2: "test"}, "look like a class"),
    ],
)
def test_folders_that_are_not_classes_are_refused(dtape, score, models, names, words):
    assert words in dtape.error(*score(names)[:3], "--method", "source", "--model", f"{models}:three")


IDS, WORDS = ("n01440764", "n02012849", "n03126707"), ("tench, Tinca tinca", "crane", "crane")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("synset_words.txt", "\n".join(map(" ".join, zip(IDS, WORDS, strict=True)))),
        ("classes.txt", "\n".join(WORDS)),
        ("numbered.txt", "2 crane\n0 tench\n1 crane"),
        ("printed.txt", repr(dict(enumerate(WORDS)))),
        ("index.json", json.dumps(dict(enumerate(zip(IDS, WORDS, strict=True))))),
        ("config.json", json.dumps({"model_type": "vit", "id2label": dict(enumerate(WORDS))})),
        ("objects.json", json.dumps([{"id": n, "name": WORDS[n]} for n in (2, 0, 1)])),
        ("table.csv", "Index;Name\r\n1;crane\r\n0;tench\r\n2;crane\r\n;\r\n"),
    ],
)
def test_class_files_as_people_keep_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    names = read_class_names(tmp_path / name, 3)
    assert (names.outputs_called("Tench"), names.outputs_called("crane")) == ({0}, {1, 2})
    assert names.shown[0].startswith("tench") and names.shown[2] == "crane"
    assert names.outputs_called(IDS[2]) == ({2} if IDS[2] in text else set())


def test_a_folder_whose_name_two_outputs_share_is_refused(dtape, score, models, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(WORDS))
    job = (*score({0: "crane"})[:3], "--model", f"{models}:three", "--classes", tmp_path / "classes.txt")
    assert "fits the outputs 1 and 2" in dtape.error(*job)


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
