"""`dtape fetch`, against a server on loopback that has small files in the official layouts."""

import tomllib

import pytest
import torch
from mirror import patch_catalogue, write_tar

from dtape_cli import downloading
from dtape_cli.classifiers.wide_resnet import WideResNet


@pytest.fixture(autouse=True)
def catalogue(mirror, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    patch_catalogue(mirror.folder, monkeypatch.setitem)


def test_fetch_makes_the_files_the_defaults_and_keeps_the_users_keys(dtape, mirror):
    config = dtape.workdir / "dtape.toml"
    config.write_text(f"# mine\nlimit = 4\nproject = 'x'\n{config.read_text()}")
    dtape("fetch", "--mirror", mirror.url)
    assert config.read_text().startswith("# mine\nlimit = 4\nproject = 'x'\n")
    assert tomllib.loads(config.read_text())["data"] == "CIFAR-10-C"
    assert (dtape.workdir / "models/cifar10/corruptions/Standard.pt").exists()
    assert not list(dtape.workdir.rglob(".*"))
    result = dtape.json("adistance", "--corruption", "fog")
    assert result["data"].endswith("CIFAR-10-C") and result["classifier"] == "robustbench:Standard"
    mirror.requests.clear()
    dtape("fetch", "--mirror", mirror.url)
    assert not mirror.requests


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"\n<!DOCTYPE html><p>Too many users", "Too many users"), (b"something else", "checksum"), (None, "")],
)
def test_a_bad_download_leaves_nothing(dtape, mirror, content, words):
    path = mirror.folder / "CIFAR-10-C.tar"
    path.write_bytes(content) if content else path.unlink()
    before = (dtape.workdir / "dtape.toml").read_text()
    message = dtape.error("fetch", "cifar-10-c", "--mirror", mirror.url)
    assert words in message and mirror.url in message
    assert [path.name for path in dtape.workdir.iterdir()] == ["dtape.toml"]
    assert (dtape.workdir / "dtape.toml").read_text() == before


def test_a_broken_connection_is_resumed(dtape, mirror):
    mirror.cut_after = 1_200_000
    assert "again to resume" in dtape.error("fetch", "cifar-10-c", "--mirror", mirror.url)
    assert not (dtape.workdir / "CIFAR-10-C").exists()
    mirror.cut_after = None
    dtape("fetch", "cifar-10-c", "--mirror", mirror.url)
    assert mirror.requests[-1][1] >= 500_000


@pytest.mark.parametrize("trouble", ["no ranges", "a whole part", "an outage", "silence"])
def test_a_download_outlasts_its_hosts_troubles(dtape, mirror, monkeypatch, trouble):
    command = ("fetch", "cifar-10-c", "--mirror", mirror.url)
    mirror.cut_after = 1_200_000
    dtape.error(*command)
    (part,), mirror.cut_after = dtape.workdir.glob(".*.download"), None
    held = part.stat().st_size
    if trouble == "no ranges":
        mirror.heeds_ranges = False
    elif trouble == "a whole part":
        part.write_bytes((mirror.folder / "CIFAR-10-C.tar").read_bytes())
    else:
        mirror.is_down, mirror.pause = trouble == "an outage", 2
        with monkeypatch.context() as patch:
            patch.setattr(downloading, "PATIENCE_SECONDS", 0.3)
            assert "again to resume" in dtape.error(*command)
        assert part.stat().st_size >= held
        mirror.is_down, mirror.pause = False, 0
    dtape(*command)
    assert (dtape.workdir / "CIFAR-10-C/fog.npy").exists()


def test_another_model_is_refused(dtape, mirror):
    torch.save(WideResNet(10, 1).state_dict(), mirror.folder / "Standard.pt")
    assert "another model" in dtape.error("fetch", "wrn-28-10", "--mirror", mirror.url)
    assert not [path for path in (dtape.workdir / "models").rglob("*") if path.is_file()]
    assert "model" not in tomllib.loads((dtape.workdir / "dtape.toml").read_text())


def test_files_downloaded_by_hand_are_accepted_and_kept(dtape, mirror):
    for item, file in (
        ("cifar-10", "cifar-10-python.tar.gz"),
        ("wrn-28-10", "Standard.pt"),
        ("cifar-10-c", "CIFAR-10-C.tar"),
    ):
        dtape("fetch", item, "--file", mirror.folder / file, "--mirror", mirror.url)
        assert (mirror.folder / file).exists()
    assert not mirror.requests
    assert len(dtape.json("adapt", "--method", "source", "--limit", 2)["segments"]) == 15


def test_an_archive_cannot_write_outside_its_folder(dtape, mirror, monkeypatch, tmp_path):
    members = {
        "../../test_batch": b"x",
        "../escaped": b"x",
        str(tmp_path / "escaped"): b"x",
        "a/batches.meta": tmp_path,
    }
    write_tar(mirror.folder / "cifar-10-python.tar.gz", members)
    patch_catalogue(mirror.folder, monkeypatch.setitem)
    dtape.error("fetch", "cifar-10", "--mirror", mirror.url)
    assert not list(tmp_path.parent.rglob("escaped"))
    assert [path.name for path in (dtape.workdir / "cifar-10-batches-py").iterdir()] == ["test_batch"]
