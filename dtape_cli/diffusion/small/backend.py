"""The small network as a denoiser, on a device."""

from functools import cached_property, lru_cache

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from dtape_cli.datasets.names import CIFAR_SIZE
from dtape_cli.devices import has_fast_bf16
from dtape_cli.diffusion.backend import PIXELS_A_BATCH, Backend
from dtape_cli.diffusion.denoiser import Denoiser
from dtape_cli.diffusion.reference import Reference
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.diffusion.small.folder import REFERENCE, SmallModel
from dtape_cli.diffusion.small.network import SmallUNet
from dtape_cli.errors import UserError, first_line

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DAMAGE = (SafetensorError, RuntimeError, KeyError, ValueError, TypeError, IndexError)
SECONDS_A_PATCH = {"cpu": 1.2e-5, "mps": 6e-7, "cuda": 3e-8}  # roughly; for a CPU, on one core


def choose_precision(requested: str | None, device: torch.device) -> str:
    if requested == "int8":
        raise UserError("`precision=int8` is for diffusers models. Leave it out.")
    return requested or ("bf16" if has_fast_bf16(device) else "fp32")


def _damaged(model: SmallModel, error: Exception) -> UserError:
    return UserError(f"The model in {model.folder} is damaged ({first_line(error)}). Copy or train it again.")


@lru_cache(maxsize=3)
def load_reference(model: SmallModel) -> Reference:
    try:
        return Reference.from_tensors(safetensors.torch.load((model.folder / REFERENCE).read_bytes()))
    except DAMAGE as error:
        raise _damaged(model, error) from error


def _load_network(model: SmallModel) -> SmallUNet:
    try:
        with torch.device("meta"):
            network = SmallUNet(model.config.patch, model.config.widths)
        network.load_state_dict(safetensors.torch.load(model.weights.read_bytes()), assign=True)
    except DAMAGE as error:
        raise _damaged(model, error) from error
    return network.float().requires_grad_(False)


class SmallDenoiser(Denoiser):
    def __init__(self, model: SmallModel, device: torch.device, precision: str) -> None:
        self.network = _load_network(model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.reference = load_reference(model)
        self._dtype = DTYPES[precision]
        # The timesteps are DDPM's, as far as the training went, so that a sampler's settings mean the same.
        alphas_bar = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
        sigmas = ((1 - alphas_bar) / alphas_bar).sqrt()
        self.sigmas = sigmas[sigmas <= model.config.most_sigma].to(device)

    def zoom(self, side: int) -> int:
        """The paper's filter keeps an image's layout. Unscaled, it would put a large image's noise back."""
        return max(1, side // CIFAR_SIZE)

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        sigma = sigma.clamp(self.sigmas[0], self.sigmas[-1])
        with torch.autocast(x.device.type, self._dtype, enabled=self._dtype != torch.float32):
            denoised: Tensor = self.network(x, sigma)
        return denoised.clamp(-1, 1) + 0 * denoised.detach()  # an overflow stays visible, as NaN


class SmallBackend(Backend):
    def __init__(self, model: SmallModel, device: torch.device, precision: str) -> None:
        super().__init__(device, precision)
        self._model = model

    @cached_property
    def _denoiser(self) -> SmallDenoiser:
        return SmallDenoiser(self._model, self.device, self.precision)

    def denoiser_for(self, sampler: Sampler) -> SmallDenoiser:
        return self._denoiser

    def seconds_an_image(self, sampler: Sampler, size: int) -> float:
        cores = min(16, torch.get_num_threads()) if self.device.type == "cpu" else 1
        return sampler.cost * (size / self._model.config.patch) ** 2 * SECONDS_A_PATCH[self.device.type] / cores

    def batch_size(self, sampler: Sampler, size: int, asked: int | None) -> int:
        pixels = PIXELS_A_BATCH[self.device.type] * self._model.config.patch**2 // 8
        return asked or max(1, pixels // size**2)
