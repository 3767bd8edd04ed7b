"""A diffusers UNet on a device: its precision, its batches and its cost."""

import threading
from functools import cached_property
from pathlib import Path
from typing import cast

import torch

from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.devices import cpu_has, gains_from_winograd, true_fp32
from dtape_cli.diffusion.backend import Backend
from dtape_cli.diffusion.settings import Fast, Sampler
from dtape_cli.diffusion.unet.checkpoint import DiffusionCheckpoint
from dtape_cli.diffusion.unet.compiled import Compiled
from dtape_cli.diffusion.unet.denoiser import UNetCall, UNetDenoiser
from dtape_cli.diffusion.unet.precision import prepare, suits
from dtape_cli.diffusion.unet.winograd import use_winograd
from dtape_cli.progress import log

# Rough costs of one 32-pixel image, for the estimate before a job and for the first batch size.
CORE_SECONDS_A_PASS = {"fp32": 0.08, "fp16": 0.08, "bf16": 0.035, "int8": 0.03}
SECONDS_A_PASS = {"cuda": 0.0003, "mps": 0.006}
BYTES_AN_IMAGE, BYTES_AN_IMAGE_WITH_GRADIENT = 8e6, 64e6
WORTH_COMPILING_FROM = 1_000_000  # passes on a GPU; torch.compile takes a minute or two

_preparing = threading.Lock()  # adapters share back ends, and diffusers patches torch while it loads a model


class UNetBackend(Backend):
    def __init__(
        self, checkpoint: DiffusionCheckpoint, device: torch.device, precision: str, engines: Path | None = None
    ) -> None:
        super().__init__(device, precision)
        self._checkpoint, self._engines = checkpoint, engines
        self._denoisers: dict[str, UNetDenoiser] = {}
        self._precisions: dict[Sampler, str] = {}
        self._is_compiled = False

    def _try_precision(self, sampler: Sampler) -> str:
        if not self._denoisers:
            self._denoisers = prepare(self._checkpoint, self.device, self.precision, self._engines)
            if gains_from_winograd(self.device):
                use_winograd(cast(UNetCall, self._denoisers["fp32"].network))
        if self.precision == "fp32" or self.precision not in self._denoisers:
            return "fp32"
        is_tried = sampler == Fast()  # by `prepare`
        if is_tried or suits(self._denoisers[self.precision], self._denoisers["fp32"], sampler, self._checkpoint.size):
            return self.precision
        log.info(f"In {self.precision} the sampler {sampler.label} strays from fp32: using fp32.")
        return "fp32"

    def precision_for(self, sampler: Sampler) -> str:
        """The reduced precision, where a trial shows that it suits this sampler."""
        if sampler not in self._precisions:
            with _preparing, true_fp32():
                self._precisions[sampler] = self._try_precision(sampler)
        return self._precisions[sampler]

    def denoiser_for(self, sampler: Sampler) -> UNetDenoiser:
        precision = self.precision_for(sampler)
        return self._denoisers[precision]

    def seconds_an_image(self, sampler: Sampler, size: int) -> float:
        is_slow = self.precision == "int8" and not cpu_has("avx512_vnni")
        on_cpu = CORE_SECONDS_A_PASS["fp32" if is_slow else self.precision] / min(16, torch.get_num_threads())
        return sampler.cost * SECONDS_A_PASS.get(self.device.type, on_cpu) * self._checkpoint.work

    def _is_coarse(self, sampler: Sampler) -> bool:
        """Coarse precisions round differently for each batch shape, so they always get the same one."""
        is_plain_cpu_pass = self.device.type == "cpu" and not sampler.needs_gradient
        return is_plain_cpu_pass and self.precision_for(sampler) in ("int8", "bf16")

    def pads_batches(self, sampler: Sampler) -> bool:
        return self._is_compiled or self._is_coarse(sampler)

    @cached_property
    def _free_bytes(self) -> int:
        """Asked once: torch keeps what a batch has used, so each later batch would be smaller."""
        return torch.cuda.mem_get_info(self.device)[0]

    def batch_size(self, sampler: Sampler, size: int, asked: int | None) -> int:
        if asked and not self._is_coarse(sampler):
            return asked
        area = (size / CIFAR_SIZE) ** 2
        if self.device.type == "cuda":
            each, most = (BYTES_AN_IMAGE_WITH_GRADIENT, 256) if sampler.needs_gradient else (BYTES_AN_IMAGE, 1024)
            fitting = 0.7 * self._free_bytes / (each * area)
            return max(1, min(most, int(fitting)))
        on_cpu = 4 if sampler.needs_gradient else 16  # a CPU is fastest within its cache
        return max(1, int((64 if self.device.type == "mps" else on_cpu) / area))

    def compile(self, sampler: Sampler, images: int, asked: bool | None) -> None:
        pays = self.device.type == "cuda" and images * sampler.passes >= WORTH_COMPILING_FROM
        if (pays if asked is None else asked) and not self._is_compiled:
            self.precision_for(sampler)  # its trial has a batch shape of its own, so it goes first
            log.info("Compiling the UNet.")
            for denoiser in self._denoisers.values():
                denoiser.network = Compiled(denoiser.network)
            self._is_compiled = True
