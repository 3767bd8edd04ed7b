"""Print the harm table of docs/results.md.

python -m benchmarks.harm CIFAR10_TEST.npz --cifar-model FILE.py:resnet20 --photos PHOTOS.npz
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harm.scoring import save_model, score
from benchmarks.harm.tasks import Task, drifted, tiled
from dtape_cli.assets import EMBEDDED
from dtape_cli.workspace import Workspace

TRAINING, STREAM = slice(0, 1400), slice(4000, 5000)  # of CIFAR-10's test set; dtape-plus was tuned on other images
TASKS = {
    "Brightness": Task("brightness", count=150),
    "Brightness, 85/15": Task("brightness", share=0.85, count=150),
    "Brightness, no BatchNorm": Task("brightness", norm="none", count=100),
    "Brightness, noisy": Task("brightness", "noise", count=150),
    "Colour": Task("colour", count=150),
    "Colour, dimmed": Task("colour", "dim", count=150),
    "Haze, unconfident, blurred": Task("haze", "blur", smoothing=0.25, count=150),
    "Grain, 85/15": Task("grain", share=0.85, count=150),
    "Grain, no BatchNorm, 80/20": Task("grain", norm="none", share=0.8, count=100),
    "Grain, dimmed": Task("grain", "dim", count=150),
    "Focus, 12 images": Task("focus", count=12),
    "Focus, one class": Task("focus", share=1.0, count=100),
    "Focus, faded": Task("focus", "fade", count=150),
    "Weave, noisy": Task("weave", "noise", count=150),
    "Direction, unconfident": Task("direction", smoothing=0.25, count=150),
    "Direction, unconfident, faded": Task("direction", "fade", smoothing=0.25, count=150),
    "Direction, dimmed, 75/25": Task("direction", "dim", share=0.75, count=150),
    "Digits": Task("digits", head="flat"),
    "Digits, heavy noise": Task("digits", "heavy noise", head="flat"),
    "Digits, no BatchNorm, noisy": Task("digits", "heavy noise", norm="none", count=100),
}
CIFAR_TASKS = {  # the classes that the stream has, and its drift
    "CIFAR-10": (range(10), "clean", 200),
    "CIFAR-10, cats and dogs": ((3, 5), "clean", 150),
    "CIFAR-10, ships, noisy": ((8,), "noise", 90),
}


def streams(options, folder):
    with np.load(options.cifar) as test:
        photos, labels = test["images"], test["labels"]
    for name, task in TASKS.items():
        if options.tiles == 1 or task.head == "pooled":
            model = save_model(task, task.model(photos[TRAINING], options.seed, options.tiles), folder)
            images, classes = task.stream(photos[STREAM], options.seed)
            yield name, *model, tiled(images, options.tiles), classes, task.drift == "clean"
    if options.tiles > 1:
        return
    for name, (classes, drift, count) in CIFAR_TASKS.items():
        rows = STREAM.start + np.flatnonzero(np.isin(labels[STREAM], classes))[:count]
        images = drifted(photos[rows], drift, np.random.default_rng(options.seed))
        yield name, options.cifar_model, None, images, labels[rows], drift == "clean"
    if options.photos:
        with np.load(options.photos) as large:
            yield "Photographs, 224 pixels", "timm:resnet18.a1_in1k", None, large["images"], large["labels"], True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path, help="CIFAR-10's test set, with `images` and `labels`")
    parser.add_argument("--cifar-model", default=EMBEDDED)
    parser.add_argument("--photos", type=Path, help="clean photographs at 224 pixels, with ImageNet's labels")
    parser.add_argument("--diffusion", help="for the default's run")
    parser.add_argument("--tiles", type=int, default=1, help="repeat each picture both ways, to make large ones")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    print("| Task | Images | `source` | `bn` | Default | Its saved model | Parts in use |")
    print("|---|--:|--:|--:|--:|--:|---|")
    harmed = []
    with tempfile.TemporaryDirectory() as folder:
        for name, *stream in streams(options, Path(folder)):
            diffusion = ("--diffusion", options.diffusion) if options.diffusion else ()
            found = score(*stream, folder, Workspace.at(None).root, diffusion)
            errors = " | ".join(f"{error:.1f}" for error in (found.source, found.bn, found.default, found.saved))
            parts = ", ".join(part for part, share in found.parts.items() if share)
            print(f"| {name} | {len(stream[2])} | {errors} | {parts} |", flush=True)
            if not found.is_harmless:
                harmed.append(name)
    sys.exit(f"Harm on: {'; '.join(harmed)}" if harmed else 0)


if __name__ == "__main__":
    main()
