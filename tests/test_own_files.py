"""dtape touches only its own files."""

import os
import stat

import h5py
import numpy as np
import pytest
from helpers import NOISE, Command
from PIL import Image

from dtape_cli.experiment.loop import Loop

FEW = (*NOISE, "--limit", 4, "--sampler", "blur")


@pytest.fixture
def photos(tmp_path, sample):
    (tmp_path / "data/cat").mkdir(parents=True)
    for number in range(4):
        Image.fromarray(sample[0][number]).save(tmp_path / f"data/cat/{number}.png")
    return tmp_path / "data"


def test_other_files_in_the_cache_are_left_alone(dtape):
    dtape("project", *FEW)
    names = ("scan_001.h5", "fast-notes.h5", "old.damaged", ".movie.partial")
    own = [dtape.workdir / "projections" / name for name in names]
    for path in own:
        path.write_text("mine")
        os.utime(path, (0, 0))
    assert dtape.json("cache", "verify")["intact"] == 1
    dtape("cache", "prune", "--all", "--yes")
    assert set((dtape.workdir / "projections").iterdir()) == set(own)


def test_a_shard_that_is_open_or_still_arriving_is_kept(dtape):
    dtape("project", *FEW)
    (shard,) = dtape.shards
    with h5py.File(shard):
        assert dtape.json("cache", "verify")["intact"] == 1
    content = shard.read_bytes()
    for length in (0, 50, len(content) // 2):
        shard.write_bytes(content[:length])
        assert dtape.json("cache", "prune", "--yes")["deleted"] == []
    shard.write_bytes(content[:-3000].ljust(len(content), b"\0"))  # some copiers make room first
    with shard.open("r+b") as copier:
        dtape.invoke("cache", "verify")
        copier.write(content)
    assert dtape.json("cache", "prune", "--yes")["deleted"] == []
    assert dtape.json("project", *FEW)["reused"] == 4


def test_nothing_is_written_inside_the_data(dtape, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, job = set(photos.rglob("*")), ("adapt", "--model", "embedded", "--method", "source", "--data")
    for data in ("data", "."):
        assert "--workdir" in Command("").error(*job, data, "--predictions", "p.csv")
    dtape("project", "--data", photos, "--sampler", "blur")
    for refused in (
        (*job, photos, "--predictions", photos / "cat/p.csv"),
        ("cache", "export", photos / "out", "--data", photos, "--sampler", "blur"),
        ("corrupt", photos, photos / "corrupted"),
    ):
        assert "is your input" in dtape.error(*refused)
    assert set(photos.rglob("*")) == before


def test_force_never_replaces_an_input_and_keeps_permissions(dtape, tmp_path, sample):
    np.save(tmp_path / "x.npy", sample[0][:4])
    job = ("adapt", "--data", tmp_path / "x.npy", "--model", "embedded", "--method", "source", "--force")
    (tmp_path / "link").symlink_to(tmp_path / "x.npy")
    for option in ("--predictions", "--save-model"):
        assert "is your input" in dtape.error(*job, option, tmp_path / "link")
    (tmp_path / "p.csv").touch(0o600)
    dtape(*job, "--predictions", tmp_path / "p.csv")
    assert stat.S_IMODE((tmp_path / "p.csv").stat().st_mode) == 0o600


def test_an_output_that_appears_during_the_run_is_kept_and_so_is_the_result(dtape, tmp_path, monkeypatch):
    run = Loop.run
    monkeypatch.setattr(Loop, "run", lambda loop: (tmp_path / "p.csv").write_text("theirs") and run(loop))
    assert "appeared during this run" in dtape.error("adapt", *FEW, "--predictions", tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text() == "theirs"
    assert len(next(tmp_path.glob("p-*.csv")).read_text().splitlines()) == 5


def test_the_users_images_are_copied_only_on_request_and_reports_hold_no_paths(dtape, photos, tmp_path):
    job = ("adapt", "--data", photos, "--model", "embedded", "--sampler", "blur")
    dtape(*job)
    dtape("report", "--html", tmp_path / "page.html")
    assert not list(dtape.workdir.rglob("*.npz")) and "image/png" not in (tmp_path / "page.html").read_text()
    for form in ("--csv", "--json"):
        assert str(tmp_path) not in dtape("report", form).stdout
    dtape(*job, "--gallery")
    assert list(dtape.workdir.rglob("*.npz"))
    dtape("cache", "prune", "--all", "--yes")
    assert not list(dtape.workdir.rglob("*.npz"))
