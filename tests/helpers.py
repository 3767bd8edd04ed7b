import copy
import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

from dtape_cli.cache.shards import read_images, read_shard, shard_paths
from dtape_cli.cli.app import app
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.pixels import image_keys
from dtape_cli.diffusion.reference import sample_reference
from dtape_cli.methods.registry import built_in, choose_method

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
RESNET20 = f"{SHARED / 'cifar_resnets.py'}:resnet20"
NOISE = ("--corruption", "gaussian_noise")
TWO = (*NOISE, "--corruption", "fog")


def cheap(method):
    """The method, with a sampler that needs no diffusion model if it projects at all."""
    return ("--method", method, *(("--sampler", "blur") if built_in(method).projections else ()))


def build(name, model, clean=None, **options):
    return choose_method(name, options).build(model, sample_reference(), clean)


def plain_copy(model):
    model = copy.deepcopy(model).requires_grad_()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean = layer.running_var = None
    return model


def assert_same_weights(ours, plain, tolerance):
    for mine, theirs in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(mine, theirs, atol=tolerance, rtol=0)


def all_pixels(dataset):
    return np.concatenate(list(dataset.stream(Shift())))


def projected(projector, sampler, pixels):
    return np.concatenate(list(projector.project(sampler, pixels, image_keys(pixels))))


class Command:
    """Runs dtape on one workspace: in this process, or with `start` and `spawn` as a process of its own."""

    def __init__(self, workdir):
        self.workdir = workdir

    def invoke(self, *arguments):
        environment = {"DTAPE_WORKDIR": str(self.workdir)}
        return CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)

    def __call__(self, *arguments):
        result = self.invoke(*arguments)
        assert result.exit_code == 0, result.stderr
        return result

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    def error(self, *arguments):
        result = self.invoke(*arguments)
        assert result.exit_code == 2, result.output
        assert result.stdout == ""
        (message,) = [line for line in result.stderr.splitlines() if line.startswith("Error")]
        return message

    def start(self, *arguments, launcher=("-m", "dtape_cli"), env=None, **options):
        environment = os.environ | {"DTAPE_WORKDIR": str(self.workdir)} | (env or {})
        command = [sys.executable, *map(str, (*launcher, *arguments))]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=environment, text=True, **pipes | options)

    def spawn(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def sibling(self, name):
        other = Command(self.workdir.with_name(name))
        other.workdir.mkdir()
        (other.workdir / "dtape.toml").write_bytes((self.workdir / "dtape.toml").read_bytes())
        return other

    @property
    def shards(self):
        return shard_paths(self.workdir / "projections")

    def projections(self):
        shards = map(read_shard, self.shards)
        return {key: image.tobytes() for s in shards for key, image in zip(s.keys, read_images(s), strict=True)}


def torchrun():
    """Two ranks, on a free port, since tests run side by side."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = ("--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}")
    return "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, "-m", "dtape_cli"


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=240)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def save_tiny_diffusion(folder, seed=0, scheduler=None, **unet):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    torch.manual_seed(seed)
    config = {
        "sample_size": 32,
        "block_out_channels": (8, 8, 16),
        "down_block_types": ("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    DDPMPipeline(UNet2DModel(**config | unet), DDPMScheduler(**scheduler or {})).save_pretrained(folder)
    return folder


def save_pictures(folder, pixels, names):
    for image, name in zip(pixels, names, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name, "PNG")
    return folder


def interrupt_after(monkeypatch, owner, name, calls):
    """A real Ctrl-C, in the middle of a step."""
    original, made = getattr(owner, name), []

    def counted(*arguments):
        made.append(1)
        if len(made) == calls:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return made


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def python_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def flip_bit(path, position, bit=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1 << bit
    path.write_bytes(content)
