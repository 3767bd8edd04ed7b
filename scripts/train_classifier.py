"""Train the embedded classifier.

    python scripts/train_classifier.py TRAIN.npz TEST.npz dtape_cli/assets/classifier.safetensors

Both archives hold uint8 `images` and `labels`. The test set is scored once, at the end.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from dtape_cli.classifiers.compact import CompactNet
from dtape_cli.devices import cpu_has

BATCH = 256
SHIFT = 2


def read(path: Path) -> tuple[Tensor, Tensor]:
    with np.load(path) as archive:
        images, labels = torch.from_numpy(archive["images"]), torch.from_numpy(archive["labels"])
    return images.permute(0, 3, 1, 2) / 255, labels.long()


@torch.no_grad()
def initialise(net: CompactNet, images: Tensor) -> None:
    """Whiten patches in the first layer and start the others near the identity: both save epochs."""
    patches = F.unfold(images - 0.5, 2).transpose(1, 2).flatten(0, 1)
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances + 3e-5).sqrt()).T.reshape(-1, 3, 2, 2)
    net.whiten.weight.copy_(torch.cat([filters, -filters]))
    net.whiten.requires_grad_(False)
    for layer in net.stages.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.dirac_(layer.weight[: layer.in_channels])
    net.head.weight.mul_(0.2)


def shift_and_flip(images: Tensor, flipped: Tensor) -> Tensor:
    padded = F.pad(images, [SHIFT] * 4, mode="reflect")
    windows = padded.unfold(2, 32, 1).unfold(3, 32, 1)
    top, left = torch.randint(2 * SHIFT + 1, (2, len(images)))
    crops = windows[torch.arange(len(images)), :, top, left]
    crops = torch.where(flipped.view(-1, 1, 1, 1), crops.flip(3), crops)
    return crops.contiguous(memory_format=torch.channels_last)


def train(net: CompactNet, images: Tensor, labels: Tensor, epochs: int) -> None:
    trained = [p for p in net.parameters() if p.requires_grad]
    optimiser = torch.optim.SGD(trained, lr=0.2, momentum=0.85, nesterov=True, weight_decay=1e-3)
    steps = epochs * (len(images) // BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: float(np.interp(step / steps, [0, 0.2, 1], [0.05, 1, 0]))
    )
    flipped = torch.rand(len(images)) < 0.5
    started = time.monotonic()
    for epoch in range(epochs):
        flipped = ~flipped  # alternating shows both sides of every image in any two epochs
        for rows in torch.randperm(len(images)).split(BATCH)[: steps // epochs]:
            with torch.autocast("cpu", torch.bfloat16, enabled=cpu_has("avx512_bf16")):
                logits = net(shift_and_flip(images[rows], flipped[rows]))
            loss = F.cross_entropy(logits.float(), labels[rows], label_smoothing=0.05)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}, {time.monotonic() - started:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("train", "test", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--epochs", type=int, default=14)
    args = parser.parse_args()

    torch.manual_seed(0)
    images, labels = read(args.train)
    net = CompactNet()
    initialise(net, images[:5000])
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    train(net, images, labels, args.epochs)
    weights = net.state_dict()
    save_file({k: (v.half() if v.ndim == 4 else v).contiguous() for k, v in weights.items()}, args.output)

    net.load_state_dict(load_file(args.output))  # score what was stored, rounding included
    images, labels = read(args.test)
    with torch.no_grad():
        predictions = torch.cat([net.eval()(batch).argmax(1) for batch in images.split(500)])
    print(f"test accuracy {100 * (predictions == labels).float().mean():.2f}%")


if __name__ == "__main__":
    main()
