"""The samplers. Each maps images x₀ in [-1, 1] to their projections, and none waits for the device."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dtape_cli.diffusion.denoiser import Denoiser
from dtape_cli.diffusion.equalising import equalise
from dtape_cli.diffusion.lowpass import lowpass
from dtape_cli.diffusion.noise_level import colour_noise, grey_noise
from dtape_cli.diffusion.settings import Blur, Dda, Fast, Ilvr, Iterative, Paper, Restore
from dtape_cli.errors import UserError

Draw = Callable[[int], Tensor]  # a number names each draw of standard normal noise
CLEAN = -1  # the timestep after the last


def transitions(model: Denoiser, settings: Iterative) -> list[tuple[int, int]]:
    """Pairs of a timestep and the next, from the start down to the clean image."""
    if settings.start >= len(model.alphas_bar):
        raise UserError(f"The diffusion model's last timestep is {len(model.alphas_bar) - 1}. Lower --start to that.")
    timesteps = torch.linspace(settings.start, 0, settings.steps, dtype=torch.float64).round().int().tolist()
    return list(pairwise([*timesteps, CLEAN]))


def diffuse(model: Denoiser, x0: Tensor, t: int, noise: Tensor) -> Tensor:
    """A draw from q(x_t | x₀)."""
    if t == CLEAN:
        return x0
    noisy: Tensor = model.alphas_bar[t] ** 0.5 * x0 + (1 - model.alphas_bar[t]) ** 0.5 * noise
    return noisy


def ancestral_step(model: Denoiser, x: Tensor, estimate: Tensor, t: int, after: int, noise: Tensor) -> Tensor:
    """A draw from p(x_after | x_t), given the estimate x̂₀ (Ho et al., 2020, equation 7)."""
    if after == CLEAN:
        return estimate
    now, then = model.alphas_bar[t], model.alphas_bar[after]
    beta = 1 - now / then
    mean: Tensor = (then**0.5 * beta * estimate + (1 - beta) ** 0.5 * (1 - then) * x) / (1 - now)
    variance = beta if model.large_variance else beta * (1 - then) / (1 - now)
    return mean.add(noise, alpha=variance**0.5)


def _everywhere(t: int, x: Tensor) -> Tensor:
    return torch.full((len(x),), t, device=x.device)


def guidance(model: Denoiser, x: Tensor, t: int, target: Tensor, scale: int, norm: str) -> tuple[Tensor, Tensor]:
    """x̂₀, and the gradient through the UNet of each image's distance ‖target - φ_D(x̂₀)‖."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        estimate = model.predict_clean(x, _everywhere(t, x))
        distance = torch.linalg.vector_norm(target - lowpass(estimate, scale), dim=(1, 2, 3))
        (gradient,) = torch.autograd.grad(distance.sum(), x)
    if norm == "squared":  # by the chain rule, out here: inside the UNet it would overflow half precision
        gradient = 2 * distance.detach().view(-1, 1, 1, 1) * gradient
    return estimate.detach(), gradient


def paper(model: Denoiser, x0: Tensor, draw: Draw, settings: Paper) -> Tensor:
    """Algorithm 1 of D-TAPE."""
    steps, target = transitions(model, settings), lowpass(x0, settings.scale)
    x = diffuse(model, x0, settings.start, draw(0))
    for t, after in steps:
        estimate, gradient = guidance(model, x, t, target, settings.scale, settings.norm)
        proposal = ancestral_step(model, x, estimate, t, after, draw(2 * t + 1))
        guided = proposal - settings.guidance * gradient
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
    steps = transitions(model, settings)
    x = diffuse(model, x0, settings.start, draw(0))
    for t, after in steps:
        proposal = ancestral_step(model, x, model.predict_clean(x, _everywhere(t, x)), t, after, draw(2 * t + 1))
        x = refine(proposal, diffuse(model, x0, after, draw(2 * t + 2)), settings.scale, settings.alpha)
    return x


def _denoise_once(model: Denoiser, noisy: Tensor, level: Tensor, x0: Tensor, settings: Fast) -> Tensor:
    """Take x̂₀ at each image's noise level, and give back the input's low frequencies."""
    t = model.timestep_for(settings.overshoot * level)
    return refine(model.predict_clean(model.signal_at(t) * noisy, t), x0, settings.scale, settings.alpha)


def fast(model: Denoiser, x0: Tensor, draw: Draw, settings: Fast) -> Tensor:
    """The paper's projection in one pass, from a noise level chosen for each image."""
    # Measure the noise that is there, across colours and along the grey axis.
    colour = colour_noise(x0)
    grey = grey_noise(x0).maximum(colour)
    total = grey.clamp_min(settings.level)
    # Top both up to one level: the UNet knows only noise that is alike in every direction.
    noise = draw(0)
    along_grey = noise.mean(1, keepdim=True)
    noisy = x0 + (total**2 - grey**2).sqrt() * along_grey + (total**2 - colour**2).sqrt() * (noise - along_grey)
    return _denoise_once(model, noisy, total, x0, settings)


def restore(model: Denoiser, x0: Tensor, draw: Draw, settings: Restore) -> Tensor:
    """Equalise, then denoise once. No noise is added, so no detail is lost to it."""
    x0 = equalise(x0 / 2 + 0.5, may_cut=False) * 2 - 1
    return _denoise_once(model, x0, grey_noise(x0).maximum(colour_noise(x0)).clamp_min(settings.level), x0, settings)


def blur(model: None, x0: Tensor, draw: Draw, settings: Blur) -> Tensor:
    """The control without diffusion: a 5x5 Gaussian."""
    taps = (-(torch.arange(-2, 3, device=x0.device) ** 2) / (2 * settings.sigma**2)).softmax(0)
    return F.conv2d(F.pad(x0, [2] * 4, mode="reflect"), taps.outer(taps).expand(3, 1, 5, 5), groups=3)


FUNCTIONS: dict[str, Callable[[Any, Tensor, Draw, Any], Tensor]] = {
    function.__name__: function for function in (fast, restore, paper, ilvr, dda, blur)
}
