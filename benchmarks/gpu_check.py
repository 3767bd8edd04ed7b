"""Check a GPU's results against the CPU's, then print the GPU rows: python -m benchmarks.gpu_check"""

import sys

import torch

from benchmarks.__main__ import parse_options, run
from benchmarks.compute import psnr, run_engine, sample
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.devices import to_tensor
from dtape_cli.diffusion.checkpoint import obtain_checkpoint
from dtape_cli.diffusion.engine import Engine
from dtape_cli.diffusion.precision import choose_precision
from dtape_cli.diffusion.settings import Blur, Dda, Fast, Ilvr, Paper, Restore
from dtape_cli.experiment.learner import Learner, uses_bf16
from dtape_cli.methods.registry import METHODS, choose_method

CPU = torch.device("cpu")
LEAST_PSNR, LEAST_AGREEMENT = 40, 0.9  # augmentations draw other noise on each device


def projections_agree(options):
    checkpoint, pixels = obtain_checkpoint(options.diffusion), sample(4, "gaussian_noise")
    exact = Engine(checkpoint, CPU, "fp32", None)
    tuned = Engine(checkpoint, options.device, choose_precision(None, options.device, Fast(), 150_000), None)
    samplers = [Fast(), Restore(), Blur(), Ilvr(), Paper(steps=10), Dda(steps=10)]
    for sampler in samplers[: 4 if tuned.precision_for(Fast()) == "int8" else None]:
        distance = psnr(run_engine(exact, sampler, pixels), run_engine(tuned, sampler, pixels))
        print(f"{sampler.label} in {tuned.precision_for(sampler)}: {distance:.0f} dB from the CPU's fp32")
        yield distance >= LEAST_PSNR


def methods_agree(options):
    x, view = to_tensor(sample(100, "fog")), to_tensor(sample(100, "brightness"))
    for name in METHODS:
        choice, predicted = choose_method(name), []
        for device, precision in ((CPU, "fp32"), (options.device, "auto")):
            model = load_classifier(options.model, device=device).model
            learner = Learner(model, choice, len(x), 0, uses_bf16(precision, choice, model))
            views = [view.to(device)] * len(choice.kind.projections)
            predicted.append(torch.cat([learner(x.to(device), views).argmax(1).cpu() for _ in range(3)]))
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
