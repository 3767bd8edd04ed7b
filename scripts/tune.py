"""Score a method on the tuning stream, once for each set of options.

    python scripts/tune.py FOLDER MODEL dtape-plus '{}' '{"lr": 0}' '{"selectivity": 0}'

FOLDER comes from make_tuning_stream.py. Projections go through the cache of $DTAPE_WORKDIR.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from dtape_cli.adapter.recipe import Recipe
from dtape_cli.allocator import tune_allocator
from dtape_cli.api import Adapter
from dtape_cli.cache.projections import projections_for
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.datasets.base import Shift
from dtape_cli.devices import choose_device, to_tensor
from dtape_cli.diffusion.settings import make_sampler
from dtape_cli.experiment.streams import Stream
from dtape_cli.methods.registry import choose_method
from dtape_cli.workspace import Workspace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    parser.add_argument("method")
    parser.add_argument("options", nargs="+", type=json.loads, help='"samplers" is a list of their settings')
    parser.add_argument("--setting", default="sudden")
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--diffusion")
    parser.add_argument("--precision", help="of the UNet")
    args = parser.parse_args()

    tune_allocator()
    device = choose_device()
    model = load_classifier(args.model, device=device).model
    projections = projections_for(model.size, args.diffusion, 0, args.precision, "auto", Workspace.at(None))
    files = sorted(args.folder.glob("*.npz"))
    pixels = np.concatenate([np.load(file)["images"][: args.limit] for file in files])
    labels = np.load(files[0])["labels"][: args.limit]
    stream = Stream([Shift(file.stem) for file in files], args.setting, rounds=args.rounds, batch_size=args.batch_size)
    print(*(file.stem for file in files), "| mean")
    for options in args.options:
        choice = choose_method(args.method, {key: value for key, value in options.items() if key != "samplers"})
        samplers = [make_sampler(**one) for one in options.get("samplers", ())]
        samplers = samplers or choice.kind.projections_at(model.size)
        with projections:
            inputs = [pixels, *(projections.of(sampler, pixels) for sampler in samplers)]
        adapter = Adapter.of(Recipe(model, choice, samplers, projections, args.batch_size))
        predicted = torch.zeros(args.rounds * len(pixels), dtype=torch.long)
        for block in stream.blocks:
            if block.resets:
                adapter.reset()
            for positions in stream.batches(block, len(labels), labels):
                places = positions + block.segments.start * len(labels)
                x, *views = (to_tensor(one[places % len(pixels)], device) for one in inputs)
                predicted[places] = adapter.step(x, views).argmax(1).cpu()
        for errors in 100 * (predicted.view(args.rounds, len(files), -1).numpy() != labels).mean(2):
            print(*(f"{error:5.1f}" for error in errors), f"| {errors.mean():.2f}", json.dumps(options), flush=True)


if __name__ == "__main__":
    main()
