"""Choosing a device, and moving images between the disk's layout and the networks'."""

import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dtape_cli.errors import UserError


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, index = name.partition(":")
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if kind not in counts or not (index or "0").isdecimal():
        raise UserError(f"Unknown device '{name}'. Choose auto, cpu, cuda, cuda:N or mps.")
    if int(index or 0) >= counts[kind]:
        raise UserError(
            f"`device={name}` is not available: torch {torch.__version__} sees {counts[kind]} {kind} devices. "
            "Use `device=cpu`, or check the driver and the torch build."
        )
    if kind == "cuda":  # torchrun starts one process a card
        return torch.device(kind, int(index or os.environ.get("LOCAL_RANK", "0")) % counts[kind])
    return torch.device(kind)


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_name(device))
    return f"{device.type} ({platform.machine()}, {torch.get_num_threads()} threads)"


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and cpu_has("avx512_bf16")


def has_fast_int8(device: torch.device) -> bool:
    return device.type == "cpu" and cpu_has("avx2")


def gains_from_winograd(device: torch.device) -> bool:
    """It is known to pay only on processors whose widest vectors are AVX2's."""
    return device.type == "cpu" and cpu_has("avx2") and not cpu_has("avx512_f")


@contextmanager
def default_modes() -> Iterator[None]:
    """Without the caller's inference mode, default device or autocast: dtape makes those choices itself."""
    if torch.get_default_dtype() != torch.float32:  # all threads share it, so it is not ours to change
        raise UserError(
            f"torch's default dtype is {torch.get_default_dtype()}, and dtape needs float32. "
            "Call `torch.set_default_dtype(torch.float32)` first."
        )
    with torch.inference_mode(False), ExitStack() as stack:
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            # Within the caller's block, cached casts would outlive the weights' updates.
            stack.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
        yield


def true_fp32() -> AbstractContextManager[None]:
    """By default cuDNN rounds the inputs of fp32 convolutions to 10 bits (TF32)."""
    cudnn = torch.backends.cudnn
    return cudnn.flags(cudnn.enabled, cudnn.benchmark, deterministic=cudnn.deterministic, allow_tf32=False)


def to_tensor(pixels: NDArray[np.uint8], device: torch.device | str = "cpu") -> Tensor:
    """uint8 NHWC becomes float NCHW in [0, 1]."""
    return torch.tensor(pixels).to(device).permute(0, 3, 1, 2).contiguous() / 255


def to_pixels(images: Tensor) -> NDArray[np.uint8]:
    return (images.detach().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
