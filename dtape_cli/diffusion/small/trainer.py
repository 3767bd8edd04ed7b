"""One step of training after another, with the state to go on from."""

from typing import Any

import numpy as np
import torch

from dtape_cli.datasets.pixels import Pixels
from dtape_cli.devices import has_fast_bf16
from dtape_cli.diffusion.small.examples import CROP, add_noise, crops
from dtape_cli.diffusion.small.muon import Muon
from dtape_cli.diffusion.small.network import SmallUNet, output_scale
from dtape_cli.errors import UserError

WIDTHS = [64, 128, 192]
LARGEST_FINE = 64  # pictures up to this side get patches of 2 pixels, and larger ones of 4
PATCHES_A_STEP = {"cpu": 12096, "mps": 24192, "cuda": 73728}
MUON_RATE, ADAM_RATE, WEIGHT_DECAY = 0.02, 0.003, 0.05
WARM_UP_STEPS, FULL_RATE_STEPS = 20, 300  # after those, the rates fall as the cube root of the step
DECAY_SHARE = 0.7  # of the time, over which the rates fall to zero


class Trainer:
    def __init__(self, pixels: Pixels, seed: int, device: torch.device) -> None:
        self.pixels, self.seed, self.device = pixels, seed, device
        self.steps = 0
        size = pixels.shape[1]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.network = SmallUNet(2 if size <= LARGEST_FINE else 4, WIDTHS)
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.batch_size = max(1, PATCHES_A_STEP[device.type] * self.network.patch**2 // min(size, CROP) ** 2)
        kernels = [weights for weights in self.network.parameters() if weights.ndim == 4]
        others = [weights for weights in self.network.parameters() if weights.ndim != 4]
        self.optimisers = [Muon(kernels, MUON_RATE, WEIGHT_DECAY), torch.optim.Adam(others, ADAM_RATE, (0.9, 0.99))]

    @torch.enable_grad()
    def step(self, share_left: float) -> float:
        """Returns the loss. The schedule follows the time, since the number of steps is not known beforehand."""
        self.steps += 1
        rng = np.random.default_rng([self.seed, self.steps])
        x0 = crops(self.pixels, self.batch_size, rng, self.device)
        noisy, sigma = add_noise(x0, torch.Generator(self.device).manual_seed(int(rng.integers(2**63))))
        with torch.autocast(self.device.type, torch.bfloat16, enabled=has_fast_bf16(self.device)):
            denoised = self.network(noisy, sigma)
        loss = ((denoised - x0) / output_scale(sigma)).square().mean()
        if not loss.isfinite():
            raise UserError("Training diverged. Start it again with another `seed` and `force`.")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        factor = min(1, self.steps / WARM_UP_STEPS, (FULL_RATE_STEPS / self.steps) ** (1 / 3))
        factor *= min(1, share_left / DECAY_SHARE)
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = factor * optimiser.defaults["lr"]
            optimiser.step()
            optimiser.zero_grad()
        return float(loss.detach())

    def state(self) -> dict[str, Any]:
        optimisers = [optimiser.state_dict() for optimiser in self.optimisers]
        return {"steps": self.steps, "network": self.network.state_dict(), "optimisers": optimisers}

    def load_state(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.network.load_state_dict(state["network"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
