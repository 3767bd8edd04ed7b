"""Time dtape beside its baselines, and print a Markdown table of medians and ratios."""

import argparse
import sys

import torch

from benchmarks import commands, compute, full_size, photos, small
from benchmarks.timing import print_header
from dtape_cli.allocator import tune_allocator
from dtape_cli.assets import EMBEDDED
from dtape_cli.devices import choose_device, describe_device
from dtape_cli.diffusion.settings import DDPM

AT_32_PIXELS = (
    compute.projection, compute.adaptation, compute.wide_resnet, small.small_model, commands.commands,
    commands.cold_start, commands.adistance, commands.memory,
)  # fmt: skip
ON_GENERATED_PHOTOS = (photos.photo_memory, photos.first_batch, photos.corrupting)
ON_REAL_PHOTOS = (full_size.default_method, full_size.baselines, full_size.latency, full_size.reading)
GROUPS = {group.__name__: group for group in (*AT_32_PIXELS, *ON_GENERATED_PHOTOS, *ON_REAL_PHOTOS)}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; default: all that can run")
    parser.add_argument("--device", type=choose_device, default="auto")
    parser.add_argument("--model", default=EMBEDDED, help="the classifier at 32 pixels, as for dtape adapt")
    parser.add_argument("--diffusion", default=DDPM)
    parser.add_argument("--compile", action="store_true", help="torch.compile the UNet")
    parser.add_argument("--photos", help="an .npz whose `images` are clean photographs of 224 pixels")
    parser.add_argument("--timm", default="resnet50.tv_in1k", help="the classifier of those")
    parser.add_argument("--images", type=int, default=256, help="of those, for each baseline")
    parser.add_argument(
        "--baseline", default=f"{sys.executable} -m benchmarks.plain", help="or another command with its arguments"
    )
    parser.add_argument(
        "--tune-allocator", action="store_true", help="as the command does; the baselines gain from it too"
    )
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"unknown groups: {', '.join(unknown)}")
    if not options.photos and any(GROUPS[name] in ON_REAL_PHOTOS for name in options.groups):
        parser.error("those groups need --photos")
    return options


def can_run(group, options):
    if group is compute.wide_resnet:
        return options.device.type != "cpu"
    return options.photos or group not in ON_REAL_PHOTOS


def main():
    options = parse_options()
    if options.tune_allocator:
        tune_allocator()
    print(f"{describe_device(options.device)}, torch {torch.__version__}\n")
    print_header()
    for name in options.groups or [name for name, group in GROUPS.items() if can_run(group, options)]:
        GROUPS[name](options)


if __name__ == "__main__":
    main()
