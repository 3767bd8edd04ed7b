"""Data of any size: it is read a part at a time, decoded once, and planned without decoding."""

import os
import tracemalloc

import numpy as np
import pytest
from helpers import flip_bit, interrupt_after, read_csv, save_pictures
from PIL import Image

from dtape_cli.api import Adapter
from dtape_cli.datasets import dataset, folders

COUNT = 60


@pytest.fixture
def photos(tmp_path, sample):
    return save_pictures(tmp_path / "photos", sample[0][:COUNT], [f"{number:02}.png" for number in range(COUNT)])


@pytest.fixture
def decoded(monkeypatch):
    """The name of each file, as often as it is decoded."""
    names, decode = [], folders.decode
    monkeypatch.setattr(folders, "decode", lambda file, path, side: names.append(path.name) or decode(file, path, side))
    monkeypatch.setattr(dataset, "CHUNK_BYTES", 1)
    return names


@pytest.mark.parametrize(
    "job", [("--method", "bn"), ("--method", "dda"), ("--sampler", "blur"), ("--setting", "mixed")]
)
def test_a_run_decodes_each_picture_once(dtape, models, photos, decoded, job):
    dtape("adapt", "--data", photos, "--model", f"{models}:tiny", "--batch-size", 10, "--precision", "fp32", *job)
    assert sorted(decoded) == sorted(path.name for path in photos.iterdir())


def test_corrupting_decodes_each_picture_once(dtape, photos, decoded, tmp_path):
    dtape("corrupt", photos, tmp_path / "out", "--corruption", "fog", "--corruption", "contrast")
    assert len(decoded) == COUNT


def test_the_first_step_does_not_wait_for_the_last_picture(dtape, models, photos, decoded, monkeypatch):
    interrupt_after(monkeypatch, Adapter, "step", 1)
    assert dtape.invoke("adapt", "--data", photos, "--model", f"{models}:tiny", "--batch-size", 4).exit_code == 130
    assert len(decoded) <= dataset.SAMPLE_IMAGES + 2 * 8


def test_a_warm_project_decodes_only_files_that_changed(dtape, photos, decoded, sample):
    assert dtape.json("project", "--data", photos)["projected"] == 2 * COUNT == 2 * len(decoded)
    decoded.clear()
    assert dtape.json("project", "--data", photos)["reused"] == 2 * COUNT and decoded == []

    before = (photos / "07.png").stat()
    Image.fromarray(sample[0][199]).save(photos / "07.png")
    os.utime(photos / "07.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert dtape.json("project", "--data", photos)["projected"] == 2 and decoded == ["07.png"]


def test_keys_are_remembered_for_one_preprocessing_and_never_from_a_damaged_file(dtape, photos):
    job = ("project", "--data", photos, "--sampler", "blur", "--size", 16)
    dtape(*job)
    flip_bit(next((dtape.workdir / "keys").iterdir()), -1)
    assert dtape.json(*job)["projected"] == 0
    assert dtape.json(*job, "--crop", 0.5)["projected"] == COUNT


def test_a_deep_picture_is_not_remembered_since_others_set_its_scale(dtape, tmp_path):
    (tmp_path / "scans").mkdir()
    job = ("project", "--data", tmp_path / "scans", "--sampler", "blur")
    Image.fromarray(np.full((32, 32), 4000, np.uint16)).save(tmp_path / "scans/a.png")
    dtape(*job)
    Image.fromarray(np.full((32, 32), 60_000, np.uint16)).save(tmp_path / "scans/b.png")
    assert dtape.json(*job)["projected"] == 2


def test_a_run_resumes_only_over_the_same_pictures(dtape, models, photos, sample, monkeypatch, tmp_path):
    job = ("adapt", "--data", photos, "--model", f"{models}:tiny", "--method", "tent", "--lr", 0.1, "--no-shuffle")
    job += ("--batch-size", 10, "--predictions", tmp_path / "p.csv", "--force")
    for changed, is_resumed in (("58.png", True), ("01.png", False)):
        with monkeypatch.context() as stopping:
            interrupt_after(stopping, Adapter, "step", 2)
            dtape.invoke(*job)
        Image.fromarray(sample[0][199]).save(photos / changed)
        assert ("Resuming" in dtape(*job).stderr) == is_resumed
        after_the_stop = read_csv(tmp_path / "p.csv")
        dtape(*job)
        assert after_the_stop == read_csv(tmp_path / "p.csv")


def test_adapt_stores_only_costly_projections_and_project_stores_all(dtape, models, photos):
    job = ("--data", photos, "--diffusion", "photo", "--method", "dda")
    adapt = ("adapt", *job, "--model", f"{models}:tiny")
    cold = dtape.json(*adapt)
    assert not dtape.shards
    assert dtape.json("project", *job)["projected"] == COUNT
    assert dtape.json(*adapt, "--no-project")["record"] == cold["record"]


def test_arrays_take_no_more_memory_when_there_are_more(dtape, models, tmp_path, monkeypatch):
    monkeypatch.setattr("dtape_cli.cache.store.SHARD_BYTES", 10**6)
    peaks = []
    for count in (8, 100, 1000):  # the first run pays for the imports
        data, corrupted = tmp_path / f"{count}.npz", tmp_path / str(count)
        np.savez(data, images=np.random.default_rng(0).integers(0, 256, (count, 128, 128, 3), np.uint8))
        shifts = ("--corruption", "contrast", "--corruption", "pixelate", "--severity", 1)
        job = ("--data", corrupted, "--size", 128, "--sampler", "blur")
        tracemalloc.start()
        dtape("corrupt", data, corrupted, "--size", 128, *shifts)
        dtape("adapt", *job, "--model", f"{models}:tiny", "--method", "dda", "--setting", "mixed")
        dtape("project", *job)
        dtape("adistance", *job, "--model", f"{models}:tiny")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 0.25 * 900 * 128 * 128 * 3
