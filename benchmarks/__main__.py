"""Time dtape beside its baselines, and print a Markdown table of medians and ratios."""

import argparse

import torch

from benchmarks import commands, compute, photos
from benchmarks.timing import print_header
from dtape_cli.allocator import keep_freed_memory
from dtape_cli.assets import EMBEDDED
from dtape_cli.devices import choose_device, describe_device
from dtape_cli.diffusion.settings import DDPM

GROUPS = {
    group.__name__: group
    for group in (
        compute.projection,
        compute.adaptation,
        compute.wide_resnet,
        commands.commands,
        commands.adistance,
        commands.memory,
        photos.photo_memory,
        photos.first_batch,
        photos.corrupting,
    )
}


def parse_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "groups", nargs="*", help=f"any of {', '.join(GROUPS)}; default: all (on a CPU, not wide_resnet)"
    )
    parser.add_argument("--device", type=choose_device, default="auto")
    parser.add_argument("--model", default=EMBEDDED, help="the classifier, as for dtape adapt")
    parser.add_argument("--diffusion", default=DDPM)
    parser.add_argument("--compile", action="store_true", help="torch.compile the UNet")
    parser.add_argument(
        "--tune-allocator", action="store_true", help="as the command does; the baselines gain from it too"
    )
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"unknown groups: {', '.join(unknown)}")
    return options


def run(options, groups):
    if options.tune_allocator:
        keep_freed_memory()
    print(f"{describe_device(options.device)}, torch {torch.__version__}\n")
    print_header()
    for name in groups:
        GROUPS[name](options)


if __name__ == "__main__":
    options = parse_options(__doc__)
    run(options, options.groups or [name for name in GROUPS if name != "wide_resnet" or options.device.type != "cpu"])
