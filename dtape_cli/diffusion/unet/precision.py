"""Choosing the UNet's precision, and proving it against fp32 before it is used."""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.benchmark import EmbeddedSource
from dtape_cli.datasets.names import CIFAR_SIZE, VALIDATION_CORRUPTIONS
from dtape_cli.devices import has_fast_bf16, has_fast_int8, to_tensor
from dtape_cli.diffusion import samplers
from dtape_cli.diffusion.lowpass import lowpass
from dtape_cli.diffusion.noise import Noise
from dtape_cli.diffusion.settings import Fast, Iterative, Sampler
from dtape_cli.diffusion.unet import int8
from dtape_cli.diffusion.unet.checkpoint import DiffusionCheckpoint
from dtape_cli.diffusion.unet.denoiser import UNetCall, UNetDenoiser, load_schedule, load_unet
from dtape_cli.digests import digest_of
from dtape_cli.errors import UserError, first_line, is_out_of_memory
from dtape_cli.files import write_atomically
from dtape_cli.progress import log

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
LEAST_PSNR = 48.0  # dB from fp32: about one grey level, RMS
MOST_GRADIENT_ERROR = 0.05
TRIAL_STEPS = 4
WORTH_PREPARING_FROM = 200  # images; preparing costs about 70 passes in fp32
CALIBRATION_LEVELS = (0.1, 0.22, 0.5)
ENGINE_VERSION = 1
NO_KERNEL = (RuntimeError, AttributeError, TypeError)  # an operator is missing, or takes other arguments


def choose_precision(requested: str | None, device: torch.device, sampler: Sampler, images: int | None) -> str:
    """`images` counts the whole job, cached or not, so that a resumed or split one chooses alike. None: a stream."""
    if requested == "int8" and (sampler.needs_gradient or not has_fast_int8(device)):
        raise UserError("`precision=int8` needs a CPU with AVX2 and a sampler without gradients. Leave it out.")
    if requested is not None:
        return requested
    if device.type != "cpu":
        return "fp16"
    if isinstance(sampler, Fast) and (images is None or images >= WORTH_PREPARING_FROM):
        return "int8" if has_fast_int8(device) else "bf16" if has_fast_bf16(device) else "fp32"
    return "fp32"


def _trial_images(first: int, each: int, size: int) -> Tensor:
    """Generated pictures under the validation corruptions. A larger model gets fewer."""
    rows = first + np.arange(max(1, each * CIFAR_SIZE // size))
    sample = EmbeddedSource()
    pixels = [sample.read(Shift(name, 5), rows + each * turn, size) for turn, name in enumerate(VALIDATION_CORRUPTIONS)]
    return to_tensor(np.concatenate(pixels)) * 2 - 1


def _noise(x: Tensor) -> Noise:
    return Noise([bytes([row]) for row in range(len(x))], 0, x)


def _project(model: UNetDenoiser, x: Tensor, settings: Sampler) -> Tensor:
    return samplers.FUNCTIONS[settings.name](model, x, _noise(x), settings)


def _psnr(one: Tensor, other: Tensor) -> float:
    return float(10 * (4 / (one - other).square().mean()).log10())


def _gradients(model: UNetDenoiser, x0: Tensor, sampler: Iterative) -> Tensor:
    """At the noisiest step, where x̂₀ magnifies the network's error most."""
    sigma = samplers.schedule(model, sampler, x0.new_zeros(len(x0)))[0].sigma
    noisy = x0 + sigma * _noise(x0)(0)
    return samplers.guidance(model, noisy, sigma, lowpass(x0, sampler.scale), sampler.scale, "l2")[1]


@torch.no_grad()
def suits(reduced: UNetDenoiser, exact: UNetDenoiser, sampler: Sampler, size: int) -> bool:
    """Whether this sampler, too, gives in the reduced precision what it gives in fp32."""
    trial = _trial_images(first=20, each=1, size=size).to(exact.sigmas.device)
    if isinstance(sampler, Iterative):
        if sampler.needs_gradient:
            expected = _gradients(exact, trial, sampler)
            error = _gradients(reduced, trial, sampler) - expected
            return bool(error.norm() <= MOST_GRADIENT_ERROR * expected.norm())
        sampler = replace(sampler, steps=min(sampler.steps, TRIAL_STEPS))
    return _psnr(_project(reduced, trial, sampler), _project(exact, trial, sampler)) >= LEAST_PSNR


@torch.no_grad()
def prepare(
    checkpoint: DiffusionCheckpoint, device: torch.device, precision: str, engines: Path | None
) -> dict[str, UNetDenoiser]:
    """The denoiser in fp32; and in `precision`, unless `fast` strays in that."""
    exact, schedule = load_unet(checkpoint).to(device), load_schedule(checkpoint)

    def denoiser(network: UNetCall) -> UNetDenoiser:
        return UNetDenoiser(network, schedule, checkpoint.scheduler, device)

    prepared = {"fp32": denoiser(exact)}
    if precision == "fp32":
        return prepared

    # What fp32 gave is kept between runs: the int8 ranges, and the projections to check against.
    trial = _trial_images(first=20, each=2, size=checkpoint.size).to(device)
    key = digest_of([checkpoint.digest, precision, ENGINE_VERSION, Fast().describe()])[:16]
    path = engines / f"{precision}-{key}.safetensors" if engines else None

    def measure() -> dict[str, Tensor]:
        with int8.recording_ranges(exact) as ranges:
            for level in CALIBRATION_LEVELS if precision == "int8" else ():
                _project(denoiser(exact), _trial_images(first=0, each=4, size=checkpoint.size), Fast(level=level))
        # Rounded, so that processes that sum in another order still agree.
        rounded = {name: seen.bfloat16().float() for name, seen in ranges.items()}
        return rounded | {"expected": _project(denoiser(exact), trial, Fast()).contiguous().cpu()}

    def reduce(measured: dict[str, Tensor]) -> tuple[UNetDenoiser, float]:
        network = copy.deepcopy(exact)
        if precision == "int8":
            int8.quantise(network, measured, torch.bfloat16 if has_fast_bf16(device) else torch.float32)
        else:
            network.to(DTYPES[precision])
        return denoiser(network), _psnr(_project(denoiser(network), trial, Fast()).cpu(), measured["expected"])

    if path is not None:
        with suppress(OSError, SafetensorError, KeyError, ValueError, *NO_KERNEL):  # absent or damaged: measure anew
            reduced, psnr = reduce(safetensors.torch.load(path.read_bytes()))
            if psnr >= LEAST_PSNR:
                return prepared | {precision: reduced}
    measured = measure()
    try:
        reduced, psnr = reduce(measured)
    except NO_KERNEL as error:
        if is_out_of_memory(error):
            raise
        log.info(f"This build of torch cannot run the model in {precision} ({first_line(error)}): using fp32.")
        return prepared
    if not psnr >= LEAST_PSNR:
        log.info(
            f"In {precision} this model is {psnr:.0f} dB from fp32, under the {LEAST_PSNR:.0f} needed: using fp32."
        )
        return prepared
    if path is not None:
        with suppress(OSError):  # only a saving of time
            write_atomically(path, safetensors.torch.save(measured))
    return prepared | {precision: reduced}
