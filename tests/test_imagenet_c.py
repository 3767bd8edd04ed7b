"""Benchmarks in ImageNet-C's layout, lists of files, subsets of classes, and fetching the archives."""

import shutil

import numpy as np
import pytest
from helpers import SHARED, read_csv, save_pictures
from mirror import npy, patch_catalogue, write_tar
from PIL import Image

from dtape_cli.datasets import imagenet_c
from dtape_cli.datasets.names import CORRUPTIONS
from dtape_cli.datasets.opening import open_source
from dtape_cli.digests import file_digest

OUTPUTS = {"n01440764": 0, "n01443537": 1, "n02099601": 207, "n15075141": 999}
FILES = [f"{wnid}/{number}.JPEG" for wnid in OUTPUTS for number in range(2)]
MODEL = """
import torch

class Reader(torch.nn.Module):
    "Its answer is in the corner pixel, which any crop would lose. Failing that, it is the next class."
    def forward(self, x):
        answer = (x[:, 0, 0, 0] * 255).round() * 4 + (x[:, 1, 0, 0] * 255).round()
        return -(torch.arange(1000) - answer[:, None] - 0.1).abs()
"""


def showing(output):
    image = np.full((16, 16, 3), 100, np.uint8)
    image[:4, :4] = (*divmod(output, 4), 0)
    return image


def write_shift(folder, off_by=0):
    save_pictures(folder, [showing(OUTPUTS[file[:9]] + off_by) for file in FILES], FILES)


@pytest.fixture
def tree(tmp_path):
    for place, off_by in (("noise/shot_noise/5", 0), ("noise/shot_noise/3", 0), ("fog/5", 3)):
        write_shift(tmp_path / "ImageNet-C" / place, off_by)
    return tmp_path / "ImageNet-C"


@pytest.fixture
def job(tmp_path, tree):
    (tmp_path / "reader.py").write_text(MODEL)
    model = ("--model", f"{tmp_path / 'reader.py'}:Reader", "--method", "source")
    return ("adapt", "--data", tree, *model, "--predictions", tmp_path / "p.csv", "--force")


def errors(result):
    return {(segment["corruption"], segment["severity"]): segment["error"] for segment in result["segments"]}


def test_a_part_of_the_benchmark_runs_by_wordnet_ids_with_or_without_groups(dtape, job, tmp_path):
    assert errors(dtape.json(*job)) == {("shot_noise", 5): 0, ("fog", 5): 75}
    row = read_csv(tmp_path / "p.csv")[4]
    assert (row["path"], row["class_name"], row["corruption"]) == (FILES[4], "golden retriever", "shot_noise")
    assert errors(dtape.json(*job, "--corruption", "shot_noise", "--severity", 3)) == {("shot_noise", 3): 0}
    assert "no fog at severity 3" in dtape.error(*job, "--severity", 3)


def test_its_files_are_not_cropped_again(dtape, job, tmp_path):
    save = "pretrained_cfg = {'input_size': (3, 32, 32), 'crop_pct': 0.5, 'interpolation': 'nearest'}\n    def forward"
    (tmp_path / "reader.py").write_text(MODEL.replace("def forward", save))
    assert dtape.json(*job, "--corruption", "shot_noise")["mean_error"] == 0
    assert dtape.json(*job, "--corruption", "shot_noise", "--crop", 0.5)["mean_error"] == 100


def test_an_incomplete_folder_is_named_and_matters_only_where_it_is_used(dtape, job, tree):
    (tree / "noise/shot_noise/5" / FILES[0]).unlink()
    assert "shot_noise/5 (7" in dtape.error(*job)
    assert dtape.json(*job, "--corruption", "fog")["segments"][0]["count"] == 8


@pytest.mark.parametrize(
    ("names", "corruptions"),
    [
        (["fog/1/a.png", "sun/1/b.png"], []),
        (["cat/1/left/a.png", "dog/1/right/b.png"], []),
        (["blue_noise/2/n01440764/a.png"], ["blue_noise"]),
        ([f"{shift}/4/{kind}/a.png" for shift in ("glare", "dust") for kind in ("cat", "dog")], ["dust", "glare"]),
        (["gaussian_noise/1/a.png", "notes/b.png"], ["gaussian_noise"]),
    ],
)
def test_class_folders_are_told_from_corruptions(tmp_path, names, corruptions):
    save_pictures(tmp_path, [showing(0)] * len(names), names)
    assert list(open_source(tmp_path).corruptions) == corruptions


def test_a_subset_of_classes_restricts_the_outputs(dtape, job, tmp_path):
    fog = (*job, "--corruption", "fog")
    assert dtape.json(*fog, "--class-subset", "data")["mean_error"] == 25  # 3 and 4 are nearest to 1
    assert [row["prediction"] for row in read_csv(tmp_path / "p.csv")[::2]] == ["1", "1", "207", "999"]

    subset = tmp_path / "subset.txt"
    subset.write_text("n01440764 tench\r\n1\r\n\r\nn02099601\r\n", encoding="utf-8-sig")
    assert "toilet tissue" in dtape.error(*fog, "--class-subset", subset)
    dtape(*fog, "--class-subset", subset, "--no-labels")
    assert read_csv(tmp_path / "p.csv")[-1]["prediction"] == "207"


def test_a_list_selects_files_and_a_limit_takes_its_start(dtape, job, tmp_path):
    listed = [FILES[5], FILES[0], FILES[7], FILES[4]]
    (tmp_path / "list.txt").write_text("\r\n".join(listed).replace("/", "\\", 1), encoding="utf-8-sig")
    result = dtape.json(*job, "--file-list", tmp_path / "list.txt", "--limit", 3)
    assert errors(result)["shot_noise", 5] == 0
    assert [row["path"] for row in read_csv(tmp_path / "p.csv")] == 2 * listed[:3]
    (tmp_path / "list.txt").write_text("n01440764/9.JPEG")
    assert "n01440764/9.JPEG" in dtape.error(*job, "--file-list", tmp_path / "list.txt")


@pytest.mark.skipif(not SHARED.exists(), reason="needs the ImageNet-C slice in ../shared/data")
def test_real_files_reach_the_classifier_as_they_are(dtape, tmp_path):
    source = open_source(SHARED / "ImageNet-C")
    assert (len(source.corruptions), source.severities, source.count) == (19, [1, 2, 3, 4, 5], 4)
    dtape("cache", "export", tmp_path / "out", "--data", source.name, "--sampler", "blur", "--sigma", 0.01)
    for path in (SHARED / "ImageNet-C/fog/5").glob("*/*"):
        np.testing.assert_array_equal(
            Image.open(tmp_path / f"out/fog/5/{path.parent.name}/{path.name}.png"), Image.open(path)
        )


@pytest.fixture
def archives(mirror, monkeypatch, tmp_path):
    write_shift(tmp_path / "one")
    for name, group in imagenet_c.GROUPS.items():
        places = [f"{corruption}/{severity}" for corruption in group.corruptions for severity in range(1, 6)]
        members = {f"{place}/{file}": (tmp_path / "one" / file).read_bytes() for place in places for file in FILES}
        strays = {"fog/5/../../../escaped": b"x", "fog/5/n01440764/link.JPEG": tmp_path}
        write_tar(mirror.folder / "compressed.gz", members | strays)
        shutil.move(mirror.folder / "compressed.gz", mirror.folder / f"{name}.tar")
    patch_catalogue(mirror.folder, monkeypatch.setitem)
    return ("fetch", "imagenet-c", "--mirror", mirror.url)


def folders_in(dtape):
    return sorted(path.relative_to(dtape.workdir).as_posix() for path in dtape.workdir.glob("*/*/*"))


def test_fetch_unpacks_only_what_was_asked_for_and_adds_to_it(dtape, archives, mirror):
    dtape(*archives, "--corruption", "fog", "--severity", 2, "--severity", 5)
    assert folders_in(dtape) == ["ImageNet-C/fog/2", "ImageNet-C/fog/5"]
    assert {name for name, _ in mirror.requests} == {"weather.tar"}
    dtape(*archives)
    source = open_source(dtape.workdir / "ImageNet-C")
    assert (source.corruptions, source.count, len(folders_in(dtape))) == (list(CORRUPTIONS), len(FILES), 16)
    assert sorted(path.name for path in dtape.workdir.iterdir()) == ["ImageNet-C", "dtape.toml"]
    mirror.requests.clear()
    dtape(*archives)
    assert not mirror.requests


def test_a_truncated_archive_leaves_no_incomplete_folder(dtape, archives, mirror, monkeypatch):
    path = mirror.folder / "noise.tar"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    job = (*archives, "--corruption", "gaussian_noise", "--corruption", "impulse_noise")
    assert "checksum" in dtape.error(*job)
    patch_catalogue(mirror.folder, monkeypatch.setitem)
    assert "Download it again" in dtape.error(*job)
    assert not (dtape.workdir / "ImageNet-C").exists()


def test_fetch_gets_cifar_100_c_and_the_list_and_changes_no_default(dtape, mirror, monkeypatch, sample):
    arrays = {f"CIFAR-100-C/{name}.npy": npy(sample[0][:10]) for name in CORRUPTIONS}
    write_tar(mirror.folder / "CIFAR-100-C.tar", arrays | {"CIFAR-100-C/labels.npy": npy(np.tile([99, 3], 5))})
    patch_catalogue(mirror.folder, monkeypatch.setitem)
    listed = mirror.folder / imagenet_c.ROBUSTBENCH_LIST.file
    listed.write_text(FILES[0])
    stand_in = imagenet_c.Download(imagenet_c.ROBUSTBENCH_LIST.url, f"sha256:{file_digest(listed)}", 1)
    monkeypatch.setattr(imagenet_c, "ROBUSTBENCH_LIST", stand_in)
    paths = dtape.json("fetch", "cifar-100-c", "imagenet-5000", "--mirror", mirror.url)
    assert open_source(paths["cifar-100-c"]).class_count == 100
    assert file_digest(dtape.workdir / "imagenet-5000.txt") == file_digest(listed)
    assert "data" not in (dtape.workdir / "dtape.toml").read_text()
