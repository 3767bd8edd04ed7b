"""Adaptation at 224 pixels, from folders of JPEGs, beside a plain script: speed, memory and latency."""

import json
import shlex
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

from benchmarks.commands import dtape, peak_megabytes
from benchmarks.compute import run_projector
from benchmarks.plain import WORKERS, plain_model
from benchmarks.timing import medians, print_row
from dtape_cli.api import Adapter
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.opening import open_source
from dtape_cli.datasets.pixels import Framing
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import PHOTO, Restore

DRIFT, BATCH, LARGE_PHOTOS = "motion_blur", 64, 48
METHODS = ("tent", "eata", "sar", "roid", "cotta")


def _photos(options, count, is_drifted):
    with np.load(options.photos) as archive:
        images = archive["images"]
    images = np.resize(np.concatenate([images, images[:, :, ::-1]]), (count, *images.shape[1:]))
    return corrupt(images, DRIFT, 5) if is_drifted else images


def _write(folder, images):
    """In two classes, since `ImageFolder` wants some."""
    for number, image in enumerate(images):
        path = folder / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path, quality=95)
    return folder


@contextmanager
def _adapt(options):
    """A folder, and the start of a command whose workspace is empty."""
    with tempfile.TemporaryDirectory() as name:
        place = ("--workdir", Path(name, "workspace"), "--device", options.device, "--batch-size", BATCH)
        yield Path(name), ("adapt", "--model", f"timm:{options.timm}", "--no-labels", "--json", *place)


def _baseline_rate(options, method, folder, *more):
    """Of its loop alone, without its start-up."""
    command = [*shlex.split(options.baseline), method, options.timm, folder, str(options.device), *more]
    seconds = float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])
    return len(list(folder.rglob("*.jpg"))) / seconds


def baselines(options):
    with _adapt(options) as (root, adapt):
        folder = _write(root / "benchmark" / DRIFT / "5", _photos(options, options.images, is_drifted=True))
        for method in METHODS:
            theirs = _baseline_rate(options, method, folder)
            result = json.loads(dtape(*adapt, "--data", root / "benchmark", "--method", method))
            ours = options.images / result["seconds"]
            print_row(f"`{method}`, {options.timm}", ours, "images/s", theirs, ours / theirs, "without start-up")


def default_method(options):
    count = 4 * options.images
    with _adapt(options) as (root, adapt):
        few = _write(root / "few", _photos(options, options.images, is_drifted=True))
        roid = _baseline_rate(options, "roid", few)
        plain = _baseline_rate(options, "source", few, "--tune-allocator")
        for stream, name, baseline in (("drifted", "ROID", roid), ("clean", "a plain pass", plain)):
            folder = _write(root / stream, _photos(options, count, is_drifted=stream == "drifted"))
            started = time.perf_counter()
            peak = peak_megabytes(*adapt, "--data", folder)
            ours = count / (time.perf_counter() - started)
            work = f"`dtape-plus` on {count:,} {stream} images against {name}, {options.timm}"
            check = f"whole process; {plain / ours:.2f} plain passes an image; peak {peak:,.0f} MB"
            print_row(work, ours, "images/s", baseline, ours / baseline, check)


def latency(options):
    device, pixels = options.device, _photos(options, 2 * BATCH, is_drifted=True)
    x, plain = to_tensor(pixels, device), plain_model(options.timm, device)
    adapter = Adapter(load_classifier(f"timm:{options.timm}").model, device=str(device))
    adapter(x[:BATCH])
    contenders = {"dtape": lambda: adapter(x[-1:], learn=False).cpu(), "plain": lambda: plain(x[-1:]).cpu()}
    ms = {name: 1000 * seconds for name, seconds in medians(contenders, 10 * options.repeats).items()}
    work, check = f"One image with `learn=False` against a plain pass, {options.timm}", ", ".join(adapter.parts)
    print_row(work, ms["dtape"], "ms", ms["plain"], ms["dtape"] / ms["plain"], f"a cost; {check}")

    project = partial(run_projector, Projector(PHOTO, device=str(device)), Restore(), pixels[:BATCH])
    seconds = medians({"dtape": project, "plain": lambda: plain(x[:BATCH]).cpu()}, options.repeats)
    ours, theirs = BATCH / seconds["dtape"], BATCH / seconds["plain"]
    print_row(f"`restore` with `photo` against a plain pass, {options.timm}", ours, "images/s", theirs, ours / theirs)


def reading(options):
    rng = np.random.default_rng(0)
    enlarged = (np.asarray(Image.fromarray(one).resize((4000, 3000))) for one in _photos(options, LARGE_PHOTOS, False))
    prepare = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()])
    with tempfile.TemporaryDirectory() as name:
        _write(Path(name), (one ^ rng.integers(0, 4, one.shape, np.uint8) for one in enlarged))

        def ours():
            dataset = Dataset(open_source(name, False), 224, framing=Framing(crop=0.875))
            return [to_tensor(pixels) for pixels in dataset.stream(Shift())]

        def theirs():
            return list(torch.utils.data.DataLoader(datasets.ImageFolder(name, prepare), 8, num_workers=WORKERS))

        seconds = medians({"dtape": ours, "plain": theirs}, options.repeats)
    rates = [LARGE_PHOTOS / seconds[name] for name in ("dtape", "plain")]
    print_row("Reading 12-megapixel JPEGs", rates[0], "images/s", rates[1], rates[0] / rates[1], "`ImageFolder`")
