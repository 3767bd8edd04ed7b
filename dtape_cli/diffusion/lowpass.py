"""Taking away fine detail: resizing, and φ_D, the paper's low-pass filter."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F


def resized(x: Tensor, side: int) -> Tensor:
    """Matching needs a view and its reference to have been shrunk alike."""
    return F.interpolate(x, side, mode="bicubic", antialias=True).clamp(0, 1)


@cache
def _matrix(side: int, scale: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The filter along one axis. As a matrix it is fast, and has a gradient, on every device."""
    impulses = torch.eye(side, dtype=torch.float64).view(side, 1, 1, side)
    shrunk = F.interpolate(impulses, (1, max(1, side // scale)), mode="bicubic", antialias=True)
    return F.interpolate(shrunk, (1, side), mode="bicubic").view(side, side).to(dtype).to(device)


def lowpass(x: Tensor, scale: int) -> Tensor:
    """Shrink by `scale` (antialiased bicubic), then enlarge again (bicubic)."""
    if scale == 1:
        return x
    matrix = _matrix(x.shape[-1], scale, x.device, x.dtype)
    return matrix.T @ x @ matrix
