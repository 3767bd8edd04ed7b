"""Whole commands on folders of 224-pixel JPEGs: memory as the data grows, start-up, and corrupting."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from benchmarks.commands import dtape, peak_megabytes
from benchmarks.compute import sample
from benchmarks.timing import print_row
from dtape_cli.datasets.names import CORRUPTIONS

FEW, MANY, CORRUPTED = 300, 50_000, 200


def light_classifier():
    """So that the data, and not the network, sets the time and the memory."""
    return nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 14 * 14, 10))


MODEL = ("--model", f"{__file__}:light_classifier", "--size", 224)


def write_photos(folder, count):
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number, image in enumerate(sample(count, None)):
        enlarged = Image.fromarray(image ^ rng.integers(0, 8, image.shape, np.uint8)).resize((224, 224))
        enlarged.save(folder / f"{number}.jpg")
    return folder


def photo_memory(options):
    peaks = {}
    with tempfile.TemporaryDirectory() as name:
        for count in (FEW, 10 * FEW):
            photos, corrupted = write_photos(Path(name, f"photos-{count}"), count), Path(name, f"corrupted-{count}")
            place = ("--workdir", Path(name, "workspace"), "--device", options.device)
            shifts = ("--corruption", "contrast", "--corruption", "pixelate", "--severity", 5)
            jobs = {
                "corrupt": ("corrupt", photos, corrupted, "--size", 224, *shifts),
                "adapt": ("adapt", "--data", photos, *MODEL, "--method", "bn", *place),
                "adapt --setting mixed": (
                    "adapt",
                    "--data",
                    corrupted,
                    *MODEL,
                    "--method",
                    "bn",
                    "--setting",
                    "mixed",
                    *place,
                ),
                "project": ("project", "--data", photos, "--size", 224, "--sampler", "blur", *place),
                "adistance": ("adistance", "--data", corrupted, *MODEL, "--sampler", "blur", *place),
            }
            for verb, job in jobs.items():
                peaks.setdefault(verb, []).append(peak_megabytes(*job))
    for verb, (few, many) in peaks.items():
        work = f"Peak memory of `{verb}`, {10 * FEW:,} photos against {FEW}"
        print_row(work, many, "MB", few, many / few, "a cost; 224 pixels, a tiny classifier")


def _seconds_to_first_step(photos, workspace):
    """With no interval between checkpoints, the first one marks the first step."""
    command = [sys.executable, "-m", "dtape_cli", "adapt", "--data", photos, *MODEL, "--workdir", workspace]
    started = time.perf_counter()
    environment = os.environ | {"DTAPE_SAVE_SECONDS": "0"}
    with subprocess.Popen(list(map(str, command)), env=environment, stderr=subprocess.DEVNULL) as process:
        while not any(workspace.glob("checkpoints/*.ckpt")):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    return time.perf_counter() - started


def first_batch(options):
    with tempfile.TemporaryDirectory() as name:
        few, many = write_photos(Path(name, "few"), FEW), Path(name, "many")
        many.mkdir()
        for number in range(MANY):
            (many / f"{number}.jpg").hardlink_to(few / f"{number % FEW}.jpg")
        short, long = (_seconds_to_first_step(folder, Path(name, f"for-{folder.name}")) for folder in (few, many))
    print_row(
        f"`adapt` to its first step, {MANY:,} files against {FEW}", long, "s", short, long / short, "a cost; cold"
    )


def corrupting(options):
    with tempfile.TemporaryDirectory() as name:
        photos = write_photos(Path(name, "photos"), CORRUPTED)
        shifts = [word for corruption in CORRUPTIONS for word in ("--corruption", corruption)]
        started = time.perf_counter()
        dtape("corrupt", photos, Path(name, "corrupted"), "--size", 224, "--severity", 5, *shifts)
        rate = CORRUPTED * len(CORRUPTIONS) / (time.perf_counter() - started)
    print_row("`corrupt --size 224`, over the 15", rate, "images/s", check="whole process")
