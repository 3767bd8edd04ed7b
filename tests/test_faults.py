"""Signals, damage, full disks and too little memory: nothing is lost, and nothing wrong is used."""

import errno
import json
import os
import random
import resource
import shutil
import time
import zipfile

import h5py
import numpy as np
import pytest
import torch
from helpers import NOISE, TWO, cheap, finish, flip_bit, interrupt_after, read_csv
from PIL import Image

from dtape_cli import assets
from dtape_cli.api import Adapter
from dtape_cli.cache.shards import DamagedShardError, read_images, read_shard
from dtape_cli.diffusion.backend import Backend
from dtape_cli.digests import file_digest
from dtape_cli.files import Output
from dtape_cli.method_names import METHODS

FEW = (*NOISE, "--limit", 8)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes_with_identical_predictions(dtape, models, monkeypatch, tmp_path, method):
    job = (
        "adapt",
        *TWO,
        "--model",
        f"{models}:tiny",
        *cheap(method),
        "--limit",
        120,
        "--batch-size",
        30,
    )
    job += ("--option", "augmentations=2") * (method == "cotta") + ("--setting", "reset") * (method == "tent")
    dtape(*job, "--predictions", tmp_path / "whole.csv", "--save-model", tmp_path / "whole")
    steps = interrupt_after(monkeypatch, Adapter, "step", 5)
    stopped = dtape.invoke(*job)
    assert stopped.exit_code == 130 and "same command" in stopped.stderr
    assert (
        "Resuming after batch 5"
        in dtape(*job, "--predictions", tmp_path / "resumed.csv", "--save-model", tmp_path / "resumed").stderr
    )
    assert len(steps) == 8
    assert read_csv(tmp_path / "resumed.csv") == read_csv(tmp_path / "whole.csv")
    assert file_digest(tmp_path / "resumed") == file_digest(tmp_path / "whole")
    assert not list((dtape.workdir / "checkpoints").iterdir())


def test_a_stop_between_the_two_outputs_does_not_block_the_rerun(dtape, monkeypatch, tmp_path):
    job = ("adapt", *FEW, "--method", "bn", "--save-model", tmp_path / "m", "--predictions", tmp_path / "p.csv")
    interrupt_after(monkeypatch, Output, "claimed", 2)
    assert dtape.invoke(*job).exit_code == 130 and (tmp_path / "m").exists()
    dtape(*job)
    assert len(read_csv(tmp_path / "p.csv")) == 8
    assert "--force" in dtape.error(*job[:-2])


def test_a_damaged_checkpoint_is_not_used(dtape, monkeypatch):
    job = ("adapt", *FEW, "--method", "tent", "--batch-size", 2)
    expected = dtape.json(*job)["segments"]
    interrupt_after(monkeypatch, Adapter, "step", 2)
    dtape.invoke(*job)
    flip_bit(next((dtape.workdir / "checkpoints").iterdir()), 900_000)
    again = dtape(*job, "--json")
    assert "is damaged" in again.stderr and json.loads(again.stdout)["segments"] == expected


def test_ctrl_c_keeps_finished_projections(dtape, monkeypatch):
    interrupt_after(monkeypatch, Backend, "project", 3)
    assert dtape.invoke("project", *FEW, "--batch-size", 3).exit_code == 130
    assert dtape.json("project", *FEW)["reused"] == 6


@pytest.mark.spawns
def test_sigterm_keeps_finished_work_and_says_how_to_go_on(dtape):
    process = dtape.start("project", "--setting", "gradual", "--precision", "fp32", env={"DTAPE_SAVE_SECONDS": "0.2"})
    while not dtape.shards and process.poll() is None:
        time.sleep(0.05)
    process.terminate()
    done = finish(process)
    assert done.returncode == 143 and "same command" in done.stderr and "Traceback" not in done.stderr
    assert dtape.json("cache", "verify")["intact"] >= 1


@pytest.mark.parametrize(
    "spoil", [lambda path: flip_bit(path, -500), lambda path: flip_bit(path, 60), lambda path: os.truncate(path, 9000)]
)
@pytest.mark.parametrize("job", [("adapt", "--method", "dda"), ("project", "--verify")])
def test_a_damaged_shard_is_named_and_recomputed(dtape, spoil, job):
    dtape("project", *FEW)
    (shard,), expected = dtape.shards, dtape.projections()
    spoil(shard)
    os.utime(shard, (0, 0))
    assert shard.name in dtape(*job, *FEW, "--precision", "fp32").stderr
    assert dtape.projections() == expected


def test_damage_is_an_error_where_it_cannot_be_mended(dtape):
    for job in (("adapt", *FEW, "--no-project"), ("cache", "verify")):
        dtape("project", *FEW)
        (shard,) = dtape.shards
        flip_bit(shard, -500)
        result = dtape.invoke(*job)
        assert result.exit_code == 2 and shard.name in result.stderr


def test_no_flipped_bit_changes_what_a_shard_gives(dtape):
    dtape("project", *NOISE, "--limit", 1, "--sampler", "blur")
    (path,), noticed = dtape.shards, 0
    good, rng = read_shard(path), random.Random(0)
    images = read_images(good)
    for position in rng.sample(range(path.stat().st_size), 600):
        flip_bit(path, position, bit := rng.randrange(8))
        try:
            shard = read_shard(path)
            assert (shard.recipe, shard.precision, shard.keys) == (good.recipe, good.precision, good.keys)
            assert np.array_equal(read_images(shard), images)
        except DamagedShardError:
            noticed += 1
        flip_bit(path, position, bit)
    assert noticed > 280


@pytest.mark.spawns
def test_a_disk_that_fills_ends_clearly_and_loses_nothing(dtape):
    dtape("project", *FEW)
    kept = dtape.projections()
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # noqa: E731
    done = dtape.spawn("project", *NOISE, "--limit", 60, preexec_fn=limit)
    assert done.returncode == 2 and "Free some disk space" in done.stderr and "Traceback" not in done.stderr
    assert dtape.projections() == kept and len(list((dtape.workdir / "projections").iterdir())) == 1


def test_a_failed_write_leaves_the_old_file(dtape, monkeypatch, tmp_path):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    dtape("adapt", *FEW, "--method", "bn")
    (tmp_path / "page.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "page.html: No space" in dtape.error("report", "--html", tmp_path / "page.html", "--force")
    assert (tmp_path / "page.html").read_text() == "old"


def test_work_that_cannot_fit_the_disk_is_refused_at_once(dtape, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for job in (
        ("project",),
        ("corrupt", assets.SAMPLE, tmp_path / "out"),
        ("fetch", "--mirror", "http://127.0.0.1:9"),
    ):
        assert "0.1 MB free" in dtape.error(*job)


@pytest.mark.spawns
def test_read_only_caches_work_and_read_only_workspaces_end_clearly(dtape):
    launcher = ("-m", "dtape_cli")
    if os.geteuid() == 0:  # root ignores permissions until it gives that power up
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv when run as root")
        command = "['setpriv', '--bounding-set=-dac_override', sys.executable, *sys.argv[1:]]"
        drop = f"import os, sys; os.execvp('setpriv', {command})"
        launcher = ("-c", drop, *launcher)
    dtape("project", *FEW)
    for folder in (dtape.workdir / "projections", dtape.workdir):
        folder.chmod(0o555)
    job = ("adapt", *FEW, "--method", "dda")
    assert dtape.spawn("project", *FEW, launcher=launcher).returncode == 0
    for refused in (job, ("project", *NOISE, "--limit", 9)):
        done = dtape.spawn(*refused, launcher=launcher)
        assert done.returncode == 2 and "Cannot write in" in done.stderr
    other = dtape.sibling("mine")
    with (other.workdir / "dtape.toml").open("a") as config:
        config.write("cache = '../workspace/projections'\n")
    assert other.spawn(*job, "--no-project", launcher=launcher).returncode == 0


def test_projection_retries_with_smaller_batches_when_memory_runs_out(dtape, monkeypatch):
    original, fits = Backend.project, 0

    def limited(engine, sampler, pixels, *rest):
        if len(pixels) > fits:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return original(engine, sampler, pixels, *rest)

    monkeypatch.setattr(Backend, "project", limited)
    assert "one image" in dtape.error("project", *FEW)
    fits = 3
    assert "batches of 2" in dtape("project", *FEW).stderr
    assert len(dtape.projections()) == 8


def test_adaptation_that_runs_out_of_memory_names_the_batch_size(dtape, monkeypatch):
    monkeypatch.setattr(Adapter, "step", lambda *_: torch.empty(2**50))
    assert "--batch-size" in dtape.error("adapt", *FEW)
    assert len(dtape.projections()) == 8


def test_data_past_the_limits_is_refused_under_a_memory_cap(dtape, tmp_path):
    with zipfile.ZipFile(tmp_path / "large.npz", "w") as archive:
        archive.writestr("images.npy", b"")
        archive.filelist[0].file_size = 10**15
    (tmp_path / "photos").mkdir()
    Image.new("1", (16_000, 16_000)).save(tmp_path / "photos/huge.png")
    (tmp_path / "scans").mkdir()
    Image.new("1", (15_000, 15_000)).save(tmp_path / "scans/large.png")
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))  # noqa: E731
    for data, words in (
        ("large.npz", "1,000,000.0 GB in"),
        ("photos", "250,000,000 pixels"),
        ("scans", "2.7 GB of memory"),
    ):
        done = dtape.spawn("corrupt", tmp_path / data, tmp_path / "out", preexec_fn=cap)
        assert done.returncode == 2 and words in done.stderr, done.stderr


def test_a_shard_opens_with_plain_h5py(dtape):
    dtape("project", *FEW)
    with h5py.File(dtape.shards[0]) as file:
        assert (file.attrs["format_version"], file["images"].shape) == (1, (8, 32, 32, 3))
        assert json.loads(file.attrs["settings"])["sampler"]["name"] == "fast"
