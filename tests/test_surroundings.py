"""Shells, file systems and builds of libraries that are not the usual ones."""

import os
import resource
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
import torch
from helpers import NOISE, finish, projected, read_csv, save_pictures, save_tiny_diffusion
from PIL import Image
from torch.distributed.run import get_args_parser

from dtape_cli import assets
from dtape_cli.allocator import HUGE_PAGES
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.opening import open_source
from dtape_cli.datasets.pixels import Framing, fit_picture
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import Dda, Fast
from dtape_cli.diffusion.unet.checkpoint import find_checkpoint
from dtape_cli.errors import is_out_of_memory
from dtape_cli.files import sole_writer

QUICK = ("adapt", *NOISE, "--limit", 8, "--method", "bn")
REPORTS_HUGE_PAGES = """
def probed():
    before = open("/proc/self/smaps").read().count(" hg")
    large = torch.empty(2**27)
    print("more huge mappings:", open("/proc/self/smaps").read().count(" hg") > before)
    return tiny()
"""


def test_a_hang_up_keeps_a_checkpoint(dtape, models):
    job = ("adapt", "--method", "tent", "--model", f"{models}:tiny", "--rounds", 1000, "--batch-size", 2, *NOISE)
    process = dtape.start(*job, env={"DTAPE_SAVE_SECONDS": "1"})
    while not (saved := list(dtape.workdir.glob("checkpoints/*.ckpt"))) and process.poll() is None:
        time.sleep(0.02)
    earlier = saved[0].read_bytes()
    time.sleep(0.3)
    process.send_signal(signal.SIGHUP)
    assert finish(process).returncode == 129
    assert saved[0].read_bytes() != earlier


@pytest.mark.skipif(not HUGE_PAGES.exists(), reason="needs Linux's transparent huge pages")
def test_the_command_asks_for_huge_pages_before_its_first_tensor(dtape, models, tmp_path, monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    probe = tmp_path / "probe.py"
    probe.write_text(models.read_text() + REPORTS_HUGE_PAGES)
    assert "more huge mappings: True" in dtape.spawn(*QUICK, "--model", f"{probe}:probed").stderr


def test_a_run_needs_no_one_to_read_it(dtape):
    reading, writing = os.pipe()
    os.close(reading)
    assert dtape.spawn(*QUICK, stderr=writing).returncode == 0
    assert dtape.spawn(*QUICK, "--seed", 1, preexec_fn=lambda: os.closerange(1, 3)).returncode == 0
    assert len(list(dtape.workdir.glob("runs/*.json"))) == 2
    assert "Traceback" not in dtape.spawn("report", stdout=writing).stderr
    os.close(writing)


def test_settings_outside_the_options_are_checked_too(dtape, monkeypatch):
    monkeypatch.setenv("DTAPE_SAVE_SECONDS", "30s")
    assert "DTAPE_SAVE_SECONDS is '30s'" in dtape.error(*QUICK)
    (dtape.workdir / "dtape.toml").write_text("size = 5000")
    assert "4096" in dtape.error(*QUICK)


def test_a_second_writer_of_a_folder_waits(dtape, tmp_path):
    with sole_writer(tmp_path / "out"):
        process = dtape.start("corrupt", assets.SAMPLE, tmp_path / "out", *NOISE, stdout=subprocess.DEVNULL)
        assert any("Waiting" in line for line in process.stderr)
        assert not list((tmp_path / "out").iterdir())
    assert finish(process).returncode == 0


def test_an_array_too_large_to_map_is_not_called_damaged(dtape, tmp_path):
    np.lib.format.open_memmap(tmp_path / "large.npy", "w+", np.uint8, (10**6, 32, 32, 3))
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))  # noqa: E731
    done = dtape.spawn("corrupt", tmp_path / "large.npy", tmp_path / "out", preexec_fn=cap)
    assert done.returncode == 2 and "ulimit -v" in done.stderr


def test_a_latin_1_file_name_gives_a_csv_that_reads_back(dtape, sample, tmp_path):
    photos = save_pictures(tmp_path / "photos", sample[0][:2], [os.fsdecode(b"caf\xe9.png"), "tea.png"])
    job = ("adapt", "--data", photos, "--model", assets.EMBEDDED, "--method", "source")
    dtape(*job, "--predictions", tmp_path / "out.csv")
    assert read_csv(tmp_path / "out.csv")[0]["path"] == "caf%E9.png"
    (tmp_path / "labels.csv").write_text("path,label\ncaf%E9.png,3\n")
    assert dtape.json(*job, "--labels", tmp_path / "labels.csv")["verdict"]["labelled"] == 1


def test_torchrun_lets_the_starting_timestep_through(dtape):
    arguments = ["project", "--sampler", "ilvr", "--timestep", "5", *NOISE, "--limit", "1"]
    assert get_args_parser().parse_args(["-m", "dtape_cli", *arguments]).training_script_args == arguments
    assert "start=5" in dtape(*arguments).stderr


@pytest.mark.parametrize(
    "words", ["DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.", "Invalid buffer size: 20.00 GB"]
)
def test_other_systems_lack_of_memory_is_recognised(words):
    assert is_out_of_memory(RuntimeError(words))


def test_a_build_without_int8_projects_in_fp32(sample, tmp_path, monkeypatch):
    folder = str(save_tiny_diffusion(tmp_path))
    monkeypatch.setattr("dtape_cli.diffusion.unet.precision.has_fast_int8", lambda _: True)
    monkeypatch.setattr(torch.ops, "onednn", None)
    found, exact = (projected(Projector(folder, 0, one, "cpu"), Fast(), sample[0][:2]) for one in (None, "fp32"))
    np.testing.assert_array_equal(found, exact)


@pytest.mark.parametrize("compiled", [lambda x, t: 1 / 0, lambda x, t: 0 * x], ids=["fails", "strays"])
@pytest.mark.parametrize("sampler", [Fast(), Dda(steps=2)], ids=["fast", "dda"])
def test_a_compiler_that_fails_gives_way(sample, tmp_path, monkeypatch, compiled, sampler):
    projector = Projector(str(save_tiny_diffusion(tmp_path)), precision="fp32", device="cpu", batch_size=2)
    expected = projected(projector, sampler, sample[0][:2])
    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    projector.backend(sampler).compile(sampler, 2, True)
    np.testing.assert_array_equal(projected(projector, sampler, sample[0][:2]), expected)


def test_a_revision_of_a_hub_model_can_be_named(tiny_diffusion, tmp_path, monkeypatch):
    shutil.copytree(tiny_diffusion, tmp_path / "models--lab--tiny/snapshots" / ("a" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert find_checkpoint(f"lab/tiny@{'a' * 40}").digest == find_checkpoint(str(tiny_diffusion)).digest
    assert find_checkpoint(f"lab/tiny@{'b' * 40}") is None


def test_the_time_estimate_follows_the_unets_size(tiny_diffusion, real_ddpm):
    assert real_ddpm.work == pytest.approx(1, abs=0.01)
    assert find_checkpoint(str(tiny_diffusion)).work < 0.01


def test_timm_takes_hub_names():
    from_hub, by_name = (load_classifier(f"timm:{prefix}resnet18.a1_in1k") for prefix in ("hf-hub:timm/", ""))
    x = torch.rand(2, 3, 224, 224)
    assert from_hub.preprocessing == by_name.preprocessing
    assert torch.equal(from_hub.model(x), by_name.model(x))


@pytest.mark.parametrize("cut", [0, 2], ids=["whole", "without its end marker"])
def test_a_large_jpeg_is_decoded_small_and_looks_the_same(sample, tmp_path, monkeypatch, cut):
    mosaic = np.hstack([np.vstack(column) for column in sample[0][:192].reshape(16, 12, 32, 32, 3)])
    path, framing, sizes = tmp_path / "a.jpg", Framing(0.875), []
    Image.fromarray(mosaic).resize((2048, 1536)).save(path, quality=92)
    expected = fit_picture(Image.open(path), 112, framing)
    os.truncate(path, path.stat().st_size - cut)
    spy = lambda picture, *rest: sizes.append(picture.size) or fit_picture(picture, *rest)  # noqa: E731
    monkeypatch.setattr("dtape_cli.datasets.folders.fit_picture", spy)
    (found,) = open_source(tmp_path).read(Shift(), np.arange(1), 112, framing)
    assert sizes == [(512, 384)]
    assert np.abs(found.astype(int) - expected).mean() < 1
