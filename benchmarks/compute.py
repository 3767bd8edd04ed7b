"""Projection and adaptation, beside the plain recipes."""

from functools import partial

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel

from benchmarks import baselines
from benchmarks.timing import medians, print_row
from dtape_cli.api import Adapter
from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.inspection import inspect
from dtape_cli.classifiers.loading import load_classifier
from dtape_cli.classifiers.wide_resnet import WideResNet
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.benchmark import EmbeddedSource
from dtape_cli.datasets.pixels import image_keys
from dtape_cli.devices import to_pixels, to_tensor
from dtape_cli.diffusion.noise import Noise
from dtape_cli.diffusion.projector import Projector
from dtape_cli.diffusion.settings import Fast, Paper
from dtape_cli.diffusion.unet.checkpoint import obtain_checkpoint

PAPER_STEPS = 10


def sample(count, corruption="fog"):
    return EmbeddedSource().read(Shift(corruption, 5) if corruption else Shift(), np.arange(count) % 200, 32)


def run_projector(projector, sampler, pixels):
    return np.concatenate(list(projector.project(sampler, pixels, image_keys(pixels))))


def psnr(one, other):
    return 10 * np.log10(255**2 / max(1e-6, np.mean((one.astype(float) - other) ** 2)))


def _projection_row(options, sampler, count, batch_sizes, plain):
    device, pixels, results = options.device, sample(count), {}
    projector = Projector(options.diffusion, device=str(device))
    backend = projector.backend(sampler)
    backend.compile(sampler, count, bool(options.compile))
    x0 = to_tensor(pixels, device) * 2 - 1
    noise = Noise(image_keys(pixels).tolist(), 0, x0)(0)

    def theirs(size):
        results["plain"] = to_pixels(torch.cat(list(map(plain, x0.split(size), noise.split(size)))) / 2 + 0.5)

    def ours():
        results["dtape"] = run_projector(projector, sampler, pixels)

    seconds = medians({size: partial(theirs, size) for size in batch_sizes} | {"dtape": ours}, options.repeats)
    best = min(batch_sizes, key=seconds.get)
    check = f"{backend.precision_for(sampler)}; baseline at batch {best}"
    check += f"; {psnr(results['plain'], results['dtape']):.0f} dB from it" if isinstance(sampler, Fast) else ""
    rates = [count * sampler.passes / seconds[name] for name in ("dtape", best)]
    print_row(f"`{sampler.name}` projection", rates[0], "passes/s", rates[1], rates[0] / rates[1], check)


def projection(options):
    checkpoint, on_cpu = obtain_checkpoint(options.diffusion), options.device.type == "cpu"
    unet = (
        UNet2DModel.from_pretrained(checkpoint.weights.parent, low_cpu_mem_usage=False)
        .to(options.device)
        .requires_grad_(False)
    )
    scheduler = DDPMScheduler.from_config(checkpoint.scheduler)
    plain = partial(baselines.fast, unet, scheduler.alphas_cumprod.to(options.device))
    _projection_row(options, Fast(), *((64, (4, 8, 16, 32)) if on_cpu else (4096, (256, 1024))), plain)
    sizes = (4, (4,)) if on_cpu else (256, (128, 256))
    _projection_row(
        options, Paper(start=PAPER_STEPS - 1), *sizes, lambda x0, _: baselines.paper(unet, scheduler, x0, PAPER_STEPS)
    )


def _adaptation_rows(options, name, model):
    x = to_tensor(sample(200, "gaussian_noise"), options.device)
    g = to_tensor(sample(200, "speckle_noise"), options.device)

    def adapter(method):
        return Adapter(model, method, device=str(options.device))

    for method in ("cotta", "dtape"):
        ours, plain, found = adapter(method), getattr(baselines.MeanTeacher(model.net), method), {}

        def step_ours(ours=ours, found=found):
            found["dtape"] = ours.step(x, [g]).argmax(1).cpu()

        def step_plain(ours=ours, plain=plain, found=found):
            torch.manual_seed(ours.step_seed())
            found["plain"] = plain(x, g).argmax(1).cpu()

        contenders = {"dtape": step_ours, "plain": step_plain}
        if method == "dtape":
            contenders["plus"] = lambda plus=adapter("dtape-plus"): plus.step(x, [g, g]).cpu()  # noqa: B008
        ms = {key: 1000 * value for key, value in medians(contenders, options.repeats).items()}
        alike = (found["dtape"] == found["plain"]).sum()
        check = f"{'bf16' if ours.recipe.source.use_bf16 else 'fp32'}; {alike} of 200 predictions alike"
        print_row(f"`{method}` step, {name}", ms["dtape"], "ms", ms["plain"], ms["plain"] / ms["dtape"], check)
    print_row(
        f"`dtape-plus` step against `dtape`'s, {name}",
        ms["plus"],
        "ms",
        ms["dtape"],
        ms["plus"] / ms["dtape"],
        "a cost",
    )


def adaptation(options):
    loaded = load_classifier(options.model, device=options.device)
    _adaptation_rows(options, loaded.name, loaded.model)


def wide_resnet(options):
    torch.manual_seed(0)
    model = Classifier(WideResNet()).to(options.device).requires_grad_(False)
    inspect(model, 32)
    _adaptation_rows(options, "WRN-28-10 (random weights)", model)
