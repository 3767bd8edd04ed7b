"""One interface over a diffusion model, whatever its schedule, prediction type and precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dtape_cli.diffusion.checkpoint import DiffusionCheckpoint
from dtape_cli.diffusion.rewrites import rewrite
from dtape_cli.errors import UserError, first_line

Network = Callable[[Tensor, Tensor], Tensor]


class Denoiser:
    """Works on fp32 images in [-1, 1]. Only the network itself runs in a lower precision."""

    def __init__(self, network: Network, alphas_bar: Tensor, config: dict[str, Any], device: torch.device) -> None:
        self.network = network
        self.alphas_bar: list[float] = alphas_bar.tolist()  # on the host, so that no step waits for the device
        self._signal = alphas_bar.sqrt().to(device)
        self._noise = (1 - alphas_bar).sqrt().to(device)
        self.prediction_type = config.get("prediction_type", "epsilon")
        self.large_variance = config.get("variance_type", "").startswith("fixed_large")
        self.clip = float(config.get("clip_sample_range", 1)) if config.get("clip_sample", True) else None

    def timestep_for(self, sigma: Tensor) -> Tensor:
        """The timesteps whose noise-to-signal ratios are nearest."""
        return (self._noise / self._signal - sigma.view(-1, 1)).abs().argmin(1)

    def signal_at(self, t: Tensor) -> Tensor:
        return self._signal[t].view(-1, 1, 1, 1)

    def predict_clean(self, x: Tensor, t: Tensor) -> Tensor:
        """x̂₀, with one timestep an image."""
        output = self.network(x, t)
        signal, noise = self.signal_at(t), self._noise[t].view(-1, 1, 1, 1)
        if self.prediction_type == "epsilon":
            output = (x - noise * output) / signal
        elif self.prediction_type == "v_prediction":
            output = signal * x - noise * output
        if self.clip is None:
            return output
        return output.clamp(-self.clip, self.clip) + 0 * output.detach()  # an overflow stays visible, as NaN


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
        unet, report = diffusers.UNet2DModel.from_pretrained(
            checkpoint.weights.parent,
            use_safetensors=checkpoint.weights.suffix == ".safetensors",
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

    alphas_bar: Tensor = DDPMScheduler.from_config(checkpoint.scheduler).alphas_cumprod
    return alphas_bar.clamp_min(1e-12)  # schedules that end at zero signal would divide by it
