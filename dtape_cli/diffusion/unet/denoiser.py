"""A diffusers model as a denoiser, whatever its schedule, prediction type and precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dtape_cli.diffusion.denoiser import Denoiser
from dtape_cli.diffusion.reference import sample_reference
from dtape_cli.diffusion.unet.checkpoint import SUPPORTED, DiffusionCheckpoint
from dtape_cli.diffusion.unet.rewrites import rewrite
from dtape_cli.errors import UserError, first_line

Network = Callable[[Tensor, Tensor], Tensor]


class UNetDenoiser(Denoiser):
    """Only the network itself runs in a lower precision."""

    def __init__(self, network: Network, alphas_bar: Tensor, config: dict[str, Any], device: torch.device) -> None:
        self.network = network
        self._signal = alphas_bar.sqrt().to(device)
        self._noise = (1 - alphas_bar).sqrt().to(device)
        self.sigmas = self._noise / self._signal
        self.reference = sample_reference()
        self.large_variance = str(config.get("variance_type")).startswith("fixed_large")
        self._config = config

    def __call__(self, x: Tensor, sigma: Tensor) -> Tensor:
        t = self.timestep_for(sigma)
        signal = self._signal[t].view(-1, 1, 1, 1)
        noise = self._noise[t].view(-1, 1, 1, 1)
        x = signal * x
        output = self.network(x, t)
        prediction_type = self._config.get("prediction_type", "epsilon")
        if prediction_type == "epsilon":
            output = (x - noise * output) / signal
        elif prediction_type == "v_prediction":
            output = signal * x - noise * output
        return self._limit(output) + 0 * output.detach()  # an overflow stays visible, as NaN

    def _limit(self, denoised: Tensor) -> Tensor:
        config = self._config
        if config.get("thresholding"):  # dynamic thresholding (Saharia et al., 2022)
            bound = denoised.flatten(1).abs().quantile(config.get("dynamic_thresholding_ratio", 0.995), dim=1)
            bound = bound.clamp(1, config.get("sample_max_value", 1)).view(-1, 1, 1, 1)
            return denoised.clamp(-bound, bound) / bound
        if config.get("clip_sample", True):
            limit = config.get("clip_sample_range", 1)
            return denoised.clamp(-limit, limit)
        return denoised


class UNetCall(nn.Module):
    """Hides a diffusers UNet's dtype, memory layout and channel conventions."""

    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet, self.channels = unet, unet.config.in_channels

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        planes = x.reshape(-1, self.channels, *x.shape[2:])  # a grey model takes each colour by itself
        planes = planes.to(self.unet.conv_in.weight.dtype, memory_format=torch.channels_last)
        output: Tensor = self.unet(planes, t.repeat_interleave(3 // self.channels), return_dict=False)[0]
        return output[:, : self.channels].to(x.dtype).reshape(x.shape)  # further channels are a learned variance


def load_unet(checkpoint: DiffusionCheckpoint) -> UNetCall:
    import diffusers

    diffusers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):  # building it draws weights
            unet, report = diffusers.UNet2DModel.from_pretrained(
                checkpoint.weights.parent,
                use_safetensors=".safetensors" in checkpoint.weights.suffixes,
                variant=checkpoint.variant,
                low_cpu_mem_usage=False,
                output_loading_info=True,
            )
        if report["missing_keys"]:  # diffusers would leave them random
            raise ValueError(f"it lacks {report['missing_keys'][0]}")
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot load {checkpoint.weights} ({first_line(error)}). Download or save it again."
        ) from error
    rewrite(unet)
    return UNetCall(unet.to(memory_format=torch.channels_last)).eval().requires_grad_(False)


def load_schedule(checkpoint: DiffusionCheckpoint) -> Tensor:
    """ᾱ for every timestep."""
    from diffusers import DDPMScheduler

    try:
        alphas_bar: Tensor = DDPMScheduler.from_config(checkpoint.scheduler).alphas_cumprod
    except NotImplementedError as error:
        raise UserError(f"The diffusion model's schedule is unknown ({first_line(error)}). {SUPPORTED}") from error
    return alphas_bar.clamp_min(1e-12)  # schedules that end at zero signal would divide by it
