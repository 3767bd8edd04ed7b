"""Draw the embedded sample from the DDPM, and label it where two classifiers agree.

    python scripts/draw_sample.py FILE.py:FACTORY dtape_cli/assets/sample.npz

One classifier is the embedded one; the first argument names the other.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from torch import Tensor

from dtape_cli.assets import EMBEDDED
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.devices import cpu_has
from dtape_cli.diffusion.settings import DDPM

PER_CLASS, CLASSES, MOST_DRAWS, BATCH, STEPS = 20, 10, 600, 20, 50


def draw(unet: UNet2DModel, scheduler: DDIMScheduler) -> Tensor:
    x = torch.randn(BATCH, 3, 32, 32)
    for t in scheduler.timesteps:
        with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has("avx512_bf16")):
            noise = unet(x, t).sample
        x = scheduler.step(noise.float(), t, x, use_clipped_model_output=True).prev_sample
    return ((x.clamp(-1, 1) + 1) * 127.5).round().byte()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("second_classifier")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()

    first, second = (load_classifier(spec).model for spec in (EMBEDDED, args.second_classifier))
    unet = UNet2DModel.from_pretrained(DDPM).to(memory_format=torch.channels_last)
    scheduler = DDIMScheduler.from_pretrained(DDPM)
    scheduler.set_timesteps(STEPS)

    torch.manual_seed(0)
    by_class: list[list[Tensor]] = [[] for _ in range(CLASSES)]
    for drawn in range(BATCH, MOST_DRAWS + 1, BATCH):
        images = draw(unet, scheduler)
        for image, label, other in zip(
            images, first(images / 255).argmax(1), second(images / 255).argmax(1), strict=True
        ):
            if label == other:
                by_class[label].append(image)
        print(f"{drawn} draws: {[len(found) for found in by_class]}", flush=True)
        if min(map(len, by_class)) >= PER_CLASS:
            break
    else:
        raise SystemExit(f"{MOST_DRAWS} draws did not give {PER_CLASS} images of every class")

    # The classes take turns, so the first N images are balanced too.
    kept = torch.stack([found[turn] for turn in range(PER_CLASS) for found in by_class])
    labels = np.tile(np.arange(CLASSES, dtype=np.uint8), PER_CLASS)
    np.savez_compressed(args.output, images=kept.permute(0, 2, 3, 1).contiguous().numpy(), labels=labels)


if __name__ == "__main__":
    main()
