"""What the cache reuses, what it never reuses, and looking after it."""

import json
import os
import shutil
import time

import h5py
import numpy as np
import pytest
import torch
from helpers import NOISE, TWO, finish, read_csv, save_tiny_diffusion, torchrun
from PIL import Image
from safetensors.torch import load_file, save_file

from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.unet import precision

FEW = (*NOISE, "--limit", 6)


def counts(result):
    return result["projected"], result["reused"]


def test_a_second_run_computes_nothing_and_imports_no_torch(dtape):
    assert counts(dtape.json("project", *FEW)) == (6, 0)
    again = dtape.spawn("project", *FEW, "--json", launcher=("-X", "importtime", "-m", "dtape_cli"))
    assert counts(json.loads(again.stdout)) == (0, 6)
    assert "h5py" in again.stderr and " torch\n" not in again.stderr


def test_a_higher_limit_computes_only_the_new_images(dtape, tmp_path, sample):
    np.save(tmp_path / "plain.npy", sample[0])
    for data in (NOISE, ("--data", tmp_path / "plain.npy", "--sampler", "fast", "--projection-seed", 3)):
        dtape("project", *data, "--limit", 6)
        assert counts(dtape.json("project", *data, "--limit", 10)) == (4, 6)


@pytest.mark.parametrize(
    "change", [("--projection-seed", 1), ("--level", 0.3), ("--alpha", 0.5), ("--scale", 2), ("--sampler", "ilvr")]
)
def test_another_setting_never_gets_old_projections(dtape, change):
    dtape("project", *FEW)
    before = dtape.projections()
    assert counts(dtape.json("project", *FEW, *change)) == (6, 0)
    for shard in dtape.shards:  # leave only the new ones
        if all(image.tobytes() in before.values() for image in h5py.File(shard)["images"]):
            shard.unlink()
    assert dtape.projections().keys() == before.keys()


def test_changed_pixels_weights_or_schedule_never_get_old_projections(dtape, tmp_path, sample):
    folder, pixels = save_tiny_diffusion(tmp_path / "model"), sample[0][:4].copy()
    job = ("project", "--data", tmp_path / "a.npy", "--diffusion", folder, "--sampler", "fast")
    np.save(tmp_path / "a.npy", pixels)
    dtape(*job)
    pixels[2, 5, 5, 1] ^= 1
    np.save(tmp_path / "a.npy", pixels)
    assert counts(dtape.json(*job)) == (1, 3)
    save_tiny_diffusion(folder, seed=1)
    assert counts(dtape.json(*job)) == (4, 0)
    save_tiny_diffusion(folder, seed=1, scheduler={"beta_end": 0.03})
    assert counts(dtape.json(*job)) == (4, 0)
    assert counts(dtape.json(*job, "--diffusion", folder.rename(tmp_path / "moved"))) == (0, 4)


def test_any_seed_reuses_the_projections_without_the_unet(dtape, monkeypatch, tmp_path, sample):
    np.save(tmp_path / "plain.npy", sample[0])
    plain = ("--data", tmp_path / "plain.npy", "--limit", 6)
    assert "dtape project" in dtape.error("adapt", *FEW, "--no-project")
    dtape("project", *FEW)
    dtape("project", *plain)
    monkeypatch.delattr(precision, "load_unet")
    for data in (FEW, (*plain, "--model", "embedded")):
        assert dtape.json("adapt", *data, "--seed", 1, "--no-project")["segments"][0]["count"] == 6


def test_copied_shards_serve_a_machine_without_weights_or_network(dtape, real_ddpm, tmp_path):
    job = (*NOISE, "--limit", 2, "--diffusion", "google/ddpm-cifar10-32")
    dtape("project", *job)
    laptop, offline = dtape.sibling("laptop"), {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    refused = laptop.spawn("project", *job, env=offline)
    assert refused.returncode == 2 and "Cannot download" in refused.stderr and "Traceback" not in refused.stderr
    shutil.copytree(dtape.workdir / "projections", laptop.workdir / "projections")
    assert laptop.spawn("adapt", *job, "--method", "dda", env=offline).returncode == 0


def test_a_projection_that_is_not_finite_is_never_stored(dtape, tmp_path):
    weights = save_tiny_diffusion(tmp_path / "model") / "unet" / "diffusion_pytorch_model.safetensors"
    for bad in (torch.nan, torch.inf):  # clipping x̂₀ would hide the second
        save_file(
            {k: v.clone() for k, v in load_file(weights).items()} | {"conv_out.bias": torch.full((3,), bad)}, weights
        )
        assert "NaN or infinite" in dtape.error("project", *FEW, "--diffusion", tmp_path / "model")
    assert not dtape.shards


def test_the_most_precise_copy_wins_and_a_coarser_is_refused(dtape):
    dtape("project", *FEW, "--precision", "bf16")
    assert counts(dtape.json("project", *FEW)) == (0, 6)
    assert counts(dtape.json("project", *FEW, "--precision", "fp32")) == (6, 0)
    assert "fast, fp32" in dtape("adapt", *FEW, "--precision", "bf16").stdout
    assert len(dtape.json("cache", "prune", "--yes")["deleted"]) == 1
    assert dtape.json("cache", "list")["recipes"][0]["precision"] == "fp32"


def test_a_bare_adapt_names_the_sampler_that_is_cached(dtape):
    dtape("project", *FEW, "--sampler", "ilvr", "--steps", 2)
    assert "--sampler ilvr --steps 2" in dtape.error("adapt", *FEW)
    assert dtape.json("adapt", *FEW, "--sampler", "ilvr", "--steps", 2, "--no-project")["sampler"] == "ilvr(steps=2)"
    assert dtape.json("adapt", *FEW, "--sampler", "fast")["sampler"] == "fast"


def test_gradual_projects_each_distinct_segment_once(dtape):
    assert counts(dtape.json("project", *FEW, "--setting", "gradual")) == (30, 0)
    assert counts(dtape.json("project", *FEW, "--method", "tent")) == (0, 0)


def test_a_long_job_is_announced_with_the_faster_choice(dtape, monkeypatch):
    monkeypatch.setattr(Projector, "project", lambda *_: iter(()))
    monkeypatch.setattr("dtape_cli.cache.planning.LONG_JOB_SECONDS", 1)  # the UNet is tiny
    notes = dtape("project", "--sampler", "paper").stderr
    assert "hours" in notes and "--sampler fast" in notes


@pytest.mark.spawns
def test_shards_and_ranks_give_the_cache_of_one_process(dtape):
    job = ("project", *TWO, "--limit", 20)
    dtape(*job)
    arrays, ranks = dtape.sibling("arrays"), dtape.sibling("ranks")
    shares = [arrays.json(*job, "--shard", f"{number}/3")["projected"] for number in range(3)]
    assert sum(shares) == 40 and min(shares) > 0
    assert counts(json.loads(ranks.spawn(*job, "--json", launcher=torchrun()).stdout)) == (40, 0)
    assert len(ranks.shards) == 2
    for other in (arrays.projections(), ranks.projections()):
        assert other.keys() == dtape.projections().keys()
        for key, image in dtape.projections().items():
            assert np.abs(np.frombuffer(image, np.uint8).astype(int) - np.frombuffer(other[key], np.uint8)).max() <= 1


@pytest.mark.spawns
def test_four_writers_and_a_reader_share_a_workspace(dtape):
    dtape("project", *NOISE, "--limit", 10)
    often = {"DTAPE_SAVE_SECONDS": "0"}
    writers = [
        dtape.start("project", *TWO, "--limit", limit, "--batch-size", 4, env=often) for limit in (30, 40, 50, 60)
    ]
    errors = set()
    while any(writer.poll() is None for writer in writers):
        errors.add(dtape.json("adapt", *NOISE, "--limit", 10, "--method", "dda", "--no-project")["mean_error"])
        dtape("cache", "verify")
        time.sleep(1)
    assert [finish(writer).returncode for writer in writers] == [0] * 4
    assert len(errors) == 1
    assert dtape.json("cache", "list")["recipes"][0]["images"] == 120


def test_export_gives_the_cached_projections(dtape, tmp_path):
    assert "dtape project" in dtape.error("cache", "export", tmp_path / "png", *FEW)
    dtape("project", *FEW)
    dtape("cache", "export", tmp_path / "png", *FEW)
    dtape("cache", "export", tmp_path / "layout", *FEW, "--format", "cifar-c")
    pictures = np.stack([Image.open(path) for path in sorted((tmp_path / "png/gaussian_noise/5").iterdir())])
    assert {picture.tobytes() for picture in pictures} == set(dtape.projections().values())
    np.testing.assert_array_equal(np.load(tmp_path / "layout/gaussian_noise.npy"), pictures)
    dtape("adapt", "--data", tmp_path / "layout", "--method", "source", "--predictions", tmp_path / "p.csv")
    assert len(read_csv(tmp_path / "p.csv")) == 6
    assert "--force" in dtape.error("cache", "export", tmp_path / "png", *FEW)


def test_prune_shows_what_it_would_delete_and_asks(dtape):
    dtape("project", *FEW)
    dtape("project", *FEW, "--sampler", "blur")
    folder = dtape.workdir / "projections"
    for name in (f".{'0' * 32}.partial", f".{'f' * 32}.partial", "notes.txt"):
        (folder / name).touch()
    os.utime(folder / f".{'0' * 32}.partial", (0, 0))
    before = set(folder.iterdir())
    unasked = dtape.invoke("cache", "prune", "blur")
    assert unasked.exit_code == 2 and "blur-" in unasked.stderr and "--yes" in unasked.stderr

    for answer in ("n", "y"):
        assert set(folder.iterdir()) == before
        keyboard, terminal = os.openpty()
        os.write(keyboard, f"{answer}\n".encode())
        dtape.spawn("cache", "prune", "blur", stdin=terminal, stderr=terminal)
    assert sorted(path.name[:5] for path in folder.iterdir()) == [".ffff", "fast-", "notes"]
