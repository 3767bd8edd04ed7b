"""Counter-based Gaussian noise: a function of the seed, the image and the step, on any device and in any batch."""

import hashlib
import math

import torch
from torch import Tensor


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


GOLDEN, MIX_1, MIX_2 = map(_signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _shift_right(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << (64 - count)) - 1)  # torch's own shift keeps the sign


def splitmix64(state: Tensor) -> Tensor:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014). int64 arithmetic wraps, as it must."""
    state = (state ^ _shift_right(state, 30)) * MIX_1
    state = (state ^ _shift_right(state, 27)) * MIX_2
    return state ^ _shift_right(state, 31)


class Noise:
    def __init__(self, image_keys: list[bytes], seed: int, like: Tensor) -> None:
        digests = (hashlib.sha256(f"{seed}:".encode() + key).digest() for key in image_keys)
        starts = torch.tensor([int.from_bytes(digest[:8], "little", signed=True) for digest in digests])
        self._shape, self._values = like.shape, like[0].numel()
        self._starts = starts.to(like.device)[:, None]

    def __call__(self, step: int) -> Tensor:
        counters = torch.arange(self._values, device=self._starts.device) + step * self._values
        bits = splitmix64(self._starts + counters * GOLDEN)
        radius = (-2 * ((_shift_right(bits, 40) + 1).float() / 2**24).log()).sqrt()  # Box-Muller
        angle = (bits & (2**24 - 1)).float() * (2 * math.pi / 2**24)
        return (radius * angle.cos()).view(self._shape)
