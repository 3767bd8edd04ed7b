"""Check a GPU's results against the CPU's, then print the GPU rows: python -m benchmarks.gpu_check"""

import sys

import torch

from benchmarks.__main__ import parse_options, run
from benchmarks.compute import psnr, run_projector, sample
from dtape_cli.api import Adapter
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import Blur, Dda, Fast, Ilvr, Paper, Restore
from dtape_cli.method_names import METHODS

CPU = torch.device("cpu")
LEAST_PSNR, LEAST_AGREEMENT = 40, 0.9  # augmentations draw other noise on each device


def projections_agree(options):
    pixels = sample(4, "gaussian_noise")
    exact = Projector(options.diffusion, precision="fp32", device="cpu")
    tuned = Projector(options.diffusion, device=str(options.device))
    for sampler in (Fast(), Restore(), Blur(), Ilvr(), Paper(steps=10), Dda(steps=10)):
        distance = psnr(run_projector(exact, sampler, pixels), run_projector(tuned, sampler, pixels))
        precision = tuned.backend(sampler).precision_for(sampler)
        print(f"{sampler.label} in {precision}: {distance:.0f} dB from the CPU's fp32")
        yield distance >= LEAST_PSNR


def methods_agree(options):
    x, view = to_tensor(sample(100, "fog")), to_tensor(sample(100, "brightness"))
    for name in METHODS:
        predicted = []
        for device, precision in ((CPU, "fp32"), (options.device, "auto")):
            model = load_classifier(options.model, device=device).model
            adapter = Adapter(model, name, classifier_precision=precision, device=str(device))
            views = [view.to(device)] * len(adapter.recipe.samplers)
            predicted.append(torch.cat([adapter.step(x.to(device), views).argmax(1).cpu() for _ in range(3)]))
        agreement = float((predicted[0] == predicted[1]).float().mean())
        print(f"{name}: {agreement:.1%} of predictions are the CPU's")
        yield agreement >= LEAST_AGREEMENT


if __name__ == "__main__":
    options = parse_options(__doc__)
    if options.device.type == "cpu":
        print("There is no GPU here, so this checks the CPU's fast paths against its fp32.")
    passed = all([*projections_agree(options), *methods_agree(options)])
    print("Results agree.\n" if passed else "RESULTS DIFFER.\n")
    run(
        options, options.groups or (["projection", "adaptation", "wide_resnet"] if options.device.type != "cpu" else [])
    )
    sys.exit(not passed)
