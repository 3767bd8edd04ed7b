"""dtape train"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dtape_cli.cli.options import BitDepth, Device, Force, Json, Workdir
from dtape_cli.cli.output import show
from dtape_cli.limits import LARGEST_SIZE


def train(
    src: Annotated[Path, Argument(metavar="SRC", help="Clean images, with or without labels: a folder, .npy or .npz.")],
    dest: Annotated[Path, Argument(metavar="DEST", help="The folder to write. --diffusion DEST then uses it.")],
    minutes: Annotated[float, Option(metavar="M", help="The time to take.")] = 10,
    size: Annotated[
        int | None,
        Option(max=LARGEST_SIZE, metavar="N", help="The classifier's. Default: the images' own up to 256, else 224."),
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="For the first weights, the crops and the noise.")] = 0,
    device: Device = None,
    bit_depth: BitDepth = None,
    force: Force = False,
    json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Train a small diffusion model on your own clean images.

    \b
    dtape train clean-scans/ scans-model --minutes 20
    dtape adapt --data scans/ --model my_net.py:build --diffusion scans-model
    """
    from dtape_cli import api
    from dtape_cli.workspace import Workspace

    device = device or Workspace.at(workdir).defaults.get("device", "auto")
    trained = api.train(
        src, dest, minutes=minutes, size=size, seed=seed, device=device, bit_depth=bit_depth, force=force
    )
    lines = [f"Trained for {trained.steps:,} steps on {trained.images:,} images. On {trained.held_out} others:"]
    for score in trained.scores:
        lines.append(f"  noise {score.noise:.2f}: {score.noisy_psnr:.1f} dB, denoised {score.denoised_psnr:.1f} dB")
    lines += [f"Wrote {trained.picture}", f"Wrote {dest}. Use it with --diffusion {dest}"]
    paths = {"folder": str(dest), "picture": str(trained.picture)}
    scores = {"scores": [score._asdict() for score in trained.scores]}
    show(json, asdict(trained) | paths | scores, "\n".join(lines))
