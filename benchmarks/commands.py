"""Whole commands at the official benchmark's size: start-up, the warm cache, reports and peak memory."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from torch import nn

from benchmarks.compute import sample
from benchmarks.timing import medians, print_row
from dtape_cli.cache.recipes import make_recipe
from dtape_cli.cache.shards import write_shard
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.datasets.manifest import CLEAN, LABELS, Manifest
from dtape_cli.datasets.names import CORRUPTIONS
from dtape_cli.datasets.pixels import image_keys
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.settings import Fast
from dtape_cli.diffusion.unet.checkpoint import obtain_checkpoint

COUNT, SHARD = 10_000, 2_500
# A child starts with its parent's peak, so a small process in between asks for it.
PEAK_OF_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def dtape(*arguments, through=()):
    command = [*through, sys.executable, "-m", "dtape_cli", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def peak_megabytes(*arguments):
    peak = dtape(*arguments, through=(sys.executable, "-c", PEAK_OF_CHILD)).split()[-1]
    return int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6


def small_classifier():
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(512, 10))


@contextmanager
def full_workspace(options):
    """150,000 distinct images and a cache that holds them. Shifted copies stand in for the projections."""
    with tempfile.TemporaryDirectory() as name:
        root, rng = Path(name), np.random.default_rng(0)
        (data := root / "data").mkdir()
        recipe = make_recipe(Fast(), obtain_checkpoint(options.diffusion).digest, 0)
        for corruption in CORRUPTIONS:
            pixels = sample(COUNT, corruption) ^ rng.integers(0, 4, (COUNT, 32, 32, 3), np.uint8)
            np.save(data / f"{corruption}.npy", pixels)
            for part in np.split(pixels, COUNT // SHARD):
                write_shard(
                    root / "projections", recipe, "fp32", options.diffusion, image_keys(part), np.roll(part, 1, 1)
                )
        np.save(data / LABELS, np.arange(COUNT) % 10)
        np.savez(data / CLEAN, images=sample(COUNT, None) ^ rng.integers(0, 4, (COUNT, 32, 32, 3), np.uint8))
        Manifest(list(CORRUPTIONS), [5], COUNT, 0, "", complete=True).write(data)
        yield root, ("--workdir", root, "--data", data, "--diffusion", options.diffusion, "--device", options.device)


def commands(options):
    with full_workspace(options) as (root, place):
        dtape("adapt", *place, "--model", f"{__file__}:small_classifier", "--method", "bn")
        (path,) = (root / "runs").glob("*.json")
        record = json.loads(path.read_text())
        for number in range(1, 500):
            record["seed"], record["classifier"]["digest"] = number % 5, str(number // 50)
            record["method"] |= {"label": f"method {number // 5 % 10}"}
            path.with_name(f"{number}.json").write_text(json.dumps(record))
        assert json.loads(dtape("project", *place, "--json"))["reused"] == len(CORRUPTIONS) * COUNT
        jobs = {
            "`project`, warm cache, 150,000 images": ("project", *place),
            "`report`, 500 runs of 750 batches": ("report", "--workdir", root),
            "`cache list`, 60 shards": ("cache", "list", "--workdir", root),
            "`--help`": ("--help",),
        }
        for work, seconds in medians(
            {work: partial(dtape, *job) for work, job in jobs.items()}, options.repeats
        ).items():
            print_row(work, seconds, "s", check="whole process")


def cold_start(options):
    with tempfile.TemporaryDirectory() as name:
        data, pixels = Path(name, "noisy.npy"), sample(1000, "gaussian_noise")
        np.save(data, pixels ^ np.random.default_rng(0).integers(0, 4, pixels.shape, np.uint8))
        place = ("--workdir", Path(name, "workspace"), "--diffusion", options.diffusion, "--device", options.device)
        job = partial(dtape, "adapt", "--data", data, "--model", options.model, *place)
        seconds = medians({"dtape": job}, repeats=1, warm_up=False)["dtape"]
    print_row("`dtape-plus` on 1,000 images of 32 pixels", seconds, "s", check="whole process; empty workspace")


def adistance(options):
    loaded, pixels = load_classifier(options.model, device=options.device), sample(COUNT)

    def forward_passes():
        for _ in range(2 * len(CORRUPTIONS) + 1):
            for batch in np.split(pixels, COUNT // 100):
                logits = loaded.model(to_tensor(batch, options.device))
        logits.cpu()

    with full_workspace(options) as (_, place):
        ours = partial(dtape, "adistance", *place, "--model", options.model)
        seconds = medians({"dtape": ours, "plain": forward_passes}, repeats=1, warm_up=False)
    ratio, check = seconds["dtape"] / seconds["plain"], "a cost: the whole process against its forward passes"
    print_row(f"`adistance`, 15 × 10,000 images, {loaded.name}", seconds["dtape"], "s", seconds["plain"], ratio, check)


def memory(options):
    with full_workspace(options) as (root, place):
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
        unet = UNet2DModel(32, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
        DDPMPipeline(unet, DDPMScheduler()).save_pretrained(root / "tiny")
        jobs = {
            "project": ("--diffusion", root / "tiny", "--precision", "fp32"),
            "adapt": ("--model", f"{__file__}:small_classifier", "--method", "dtape"),
        }
        for verb, job in jobs.items():
            peaks = []
            for names in (CORRUPTIONS[:1], CORRUPTIONS[1:11]):
                segments = [word for name in names for word in ("--corruption", name)]
                peaks.append(peak_megabytes(verb, *place, *job, *segments))
            work = f"Peak memory of `{verb}`, 10 segments against 1"
            print_row(
                work, peaks[1], "MB", peaks[0], peaks[1] / peaks[0], "a cost; 10,000 images a segment, tiny networks"
            )
