"""Write the images on which dtape's defaults were chosen, one .npz for each shift.

    python scripts/make_tuning_stream.py CIFAR10_TEST.npz FOLDER
    python scripts/make_tuning_stream.py PHOTOS.npz FOLDER --first 0 --count 128

They are CIFAR-10's test images 5000 and up, or photographs of 224 pixels: clean, under the four validation corruptions,
and under five further shifts, or ten for photographs.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

from dtape_cli.datasets.corruptions import corrupt
from dtape_cli.datasets.depth import to_uint8
from dtape_cli.datasets.names import LARGEST_SMALL, VALIDATION_CORRUPTIONS
from dtape_cli.datasets.pixels import LUMA, Pixels


def shifted_when_large(clean: Pixels) -> dict[str, Pixels]:
    rng, x, side = np.random.default_rng(2), clean / 255, clean.shape[1]
    rows, columns = np.indices((side, side))

    def rippled(height: float, across: float, along: float) -> Pixels:
        waves = (rows + height * np.sin(columns / across), columns + height * np.sin(rows / along))
        down, right = (wave.round().astype(int).clip(0, side - 1) for wave in waves)
        return clean[:, down, right]

    ghosts = [np.roll(x, (step, 2 * step), (1, 2)) for step in (-3, 0, 3)]
    drops = ndimage.uniform_filter1d(1.0 * (rng.random((*x.shape[:3], 1)) < 0.02), 15, axis=1)
    return {
        "rippled": rippled(4, 2.1, 2.6),
        "wavy": rippled(5, 4, 5),
        "ghosted": to_uint8(np.mean(ghosts, 0), 1),
        "rain": to_uint8(0.8 * x + 7 * drops, 1),
        "low_light": to_uint8(0.12 * x + rng.normal(0, 0.02, x.shape), 1),
    }


def shifted(clean: Pixels) -> dict[str, Pixels]:
    rng, x, count = np.random.default_rng(1), clean / 255, len(clean)
    side = clean.shape[1]
    slip, noise = (4, 0.25) if side > LARGEST_SMALL else (1, 0.08)
    light = ndimage.gaussian_filter(rng.normal(size=(count, side, side, 1)), 5 * side / 32, axes=(1, 2))
    light = (light - light.min((1, 2, 3), keepdims=True)) / np.ptp(light, axis=(1, 2, 3), keepdims=True)
    columns = np.clip(np.arange(side) + rng.integers(-slip, slip + 1, (count, side, 1)), 0, side - 1)
    validation = {name: corrupt(clean, name, 5) for name in VALIDATION_CORRUPTIONS}
    own = {
        "faded": to_uint8(0.55 + 0.25 * (x - 0.5), 1),
        "slipped_lines": np.take_along_axis(clean, columns[..., None], axis=2),
        "grey_noise": to_uint8((x @ LUMA)[..., None] + rng.normal(0, noise, light.shape), 1).repeat(3, 3),
        "glare": to_uint8((x + light) / 2, 1),
        "compressed_speckle": corrupt(validation["speckle_noise"], "jpeg_compression", 1),
    }
    return validation | own | (shifted_when_large(clean) if side > LARGEST_SMALL else {}) | {"clean": clean}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--first", type=int, default=5000)
    parser.add_argument("--count", type=int, default=1000)
    args = parser.parse_args()

    with np.load(args.test) as test:
        clean, labels = (test[name][args.first : args.first + args.count] for name in ("images", "labels"))
    args.folder.mkdir(parents=True, exist_ok=True)
    for number, (name, images) in enumerate(shifted(clean).items()):
        np.savez(args.folder / f"{number:02}-{name}.npz", images=images, labels=labels)


if __name__ == "__main__":
    main()
