"""The samplers. Each maps images x₀ in [-1, 1] to their projections, and none waits for the device.

A noisy image is x₀ + sigma · noise, and every sigma is a tensor with one value an image.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.diffusion.denoiser import Denoiser
from dtape_cli.diffusion.equalising import equalise
from dtape_cli.diffusion.lowpass import lowpass
from dtape_cli.diffusion.noise_level import NoiseLevel
from dtape_cli.diffusion.settings import Blur, Dda, Fast, Ilvr, Iterative, Paper, Restore
from dtape_cli.errors import UserError

Draw = Callable[[int], Tensor]  # a number names each draw of standard normal noise


class Step(NamedTuple):
    t: int  # names the step's draws
    sigma: Tensor
    sigma_next: Tensor


def schedule(model: Denoiser, settings: Iterative, least_sigma: Tensor) -> list[Step]:
    """Evenly spaced timesteps down to the clean image, from the start or from `least_sigma` if that is noisier."""
    if settings.start >= len(model.sigmas):
        raise UserError(f"The diffusion model's last timestep is {len(model.sigmas) - 1}. Lower `start` to that.")
    nominal = torch.linspace(settings.start, 0, settings.steps, dtype=torch.float64).round().int().tolist()
    starts = model.timestep_for(least_sigma).clamp_min(settings.start).view(-1, 1, 1, 1)
    sigmas = [model.sigmas[starts * t // settings.start if settings.start else starts] for t in nominal]
    sigmas.append(torch.zeros_like(sigmas[0]))
    return list(map(Step, nominal, sigmas, sigmas[1:]))


def _norm(sigma: Tensor) -> Tensor:
    """DDPM's x_t is the noisy image divided by this."""
    return (1 + sigma**2).sqrt()


def ancestral_step(x: Tensor, denoised: Tensor, step: Step, noise: Tensor, large_variance: bool = False) -> Tensor:
    """A draw from the posterior at the next noise level (Ho et al., 2020, equation 7), which holds at any stride."""
    _, sigma, sigma_next = step
    mean = denoised.lerp(x, (sigma_next / sigma) ** 2)
    ratio = _norm(sigma_next) / _norm(sigma) if large_variance and step.t else sigma_next / sigma
    return mean + ratio * (sigma**2 - sigma_next**2).sqrt() * noise


def guidance(model: Denoiser, x: Tensor, sigma: Tensor, target: Tensor, scale: int, norm: str) -> tuple[Tensor, Tensor]:
    """x̂₀, and the gradient of each image's distance ‖target - φ_D(x̂₀)‖ with respect to DDPM's x_t."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        denoised = model(x, sigma)
        distance = torch.linalg.vector_norm(target - lowpass(denoised, scale), dim=(1, 2, 3))
        (gradient,) = torch.autograd.grad(distance.sum(), x)
    if norm == "squared":  # by the chain rule, out here: inside the UNet it would overflow half precision
        gradient = 2 * distance.detach().view(-1, 1, 1, 1) * gradient
    return denoised.detach(), _norm(sigma) * gradient


def paper(model: Denoiser, x0: Tensor, draw: Draw, settings: Paper) -> Tensor:
    """Algorithm 1 of D-TAPE."""
    steps = schedule(model, settings, x0.new_zeros(len(x0)))
    target = lowpass(x0, settings.scale)
    # The larger variance is near the posterior's only between neighbouring timesteps. On a stride it leaves noise.
    large_variance = model.large_variance and not settings.is_strided
    x = x0 + steps[0].sigma * draw(0)
    for step in steps:
        denoised, gradient = guidance(model, x, step.sigma, target, settings.scale, settings.norm)
        proposal = ancestral_step(x, denoised, step, draw(2 * step.t + 1), large_variance)
        guided = proposal - settings.guidance * _norm(step.sigma_next) * gradient
        x = settings.alpha * guided + (1 - settings.alpha) * proposal
    return x


def dda(model: Denoiser, x0: Tensor, draw: Draw, settings: Dda) -> Tensor:
    """The sampler of DDA (Gao et al., 2023), with a per-image norm: Algorithm 1 without its blend."""
    return paper(model, x0, draw, Paper(settings.start, settings.steps, settings.scale, settings.guidance, alpha=1))


def refine(proposal: Tensor, reference: Tensor, scale: int, alpha: float) -> Tensor:
    """Move the proposal's low frequencies a share α of the way to the reference's."""
    return proposal + alpha * lowpass(reference - proposal, scale)


def ilvr(model: Denoiser, x0: Tensor, draw: Draw, settings: Ilvr) -> Tensor:
    """The paper's prose: ILVR (Choi et al., 2021), blended with the proposal at each step."""
    present = NoiseLevel.of(x0)
    steps = schedule(model, settings, present.grey)
    x = present.top_up(x0, steps[0].sigma, draw(0))
    for step in steps:
        proposal = ancestral_step(x, model(x, step.sigma), step, draw(2 * step.t + 1))
        reference = present.top_up(x0, step.sigma_next, draw(2 * step.t + 2))
        x = refine(proposal, reference, settings.scale, settings.alpha)
    return x


def fast(model: Denoiser, x0: Tensor, draw: Draw, settings: Fast) -> Tensor:
    """The paper's projection in one pass, from a noise level chosen for each image."""
    zoom = model.zoom(x0.shape[-1])
    present = NoiseLevel.of(x0, with_grain=zoom > 1)
    sigma = present.grey.clamp_min(settings.level)
    denoised = model(present.top_up(x0, sigma, draw(0)), settings.overshoot * sigma)
    return refine(denoised, x0, settings.scale * zoom, settings.alpha)


def restore(model: Denoiser, x0: Tensor, draw: Draw, settings: Restore) -> Tensor:
    """Equalise, then denoise once. No noise is added, so no detail is lost to it."""
    x0 = equalise(x0 / 2 + 0.5, model.reference.bands_at(x0.shape[-1]), may_cut=False) * 2 - 1
    zoom = model.zoom(x0.shape[-1])
    sigma = NoiseLevel.of(x0, with_grain=zoom > 1).grey.clamp_min(settings.level)
    denoised = model(x0, settings.overshoot * sigma)
    return refine(denoised, x0, settings.scale * zoom, settings.alpha)


def blur(model: None, x0: Tensor, draw: Draw, settings: Blur) -> Tensor:
    """The control without diffusion: a 5x5 Gaussian."""
    taps = (-(torch.arange(-2, 3, device=x0.device) ** 2) / (2 * settings.sigma**2)).softmax(0)
    return F.conv2d(F.pad(x0, [2] * 4, mode="reflect"), taps.outer(taps).expand(3, 1, 5, 5), groups=3)


FUNCTIONS: dict[str, Callable[[Any, Tensor, Draw, Any], Tensor]] = {
    function.__name__: function for function in (fast, restore, paper, ilvr, dda, blur)
}
