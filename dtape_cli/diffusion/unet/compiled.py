"""A network under torch.compile, which gives way to the plain one if it fails or strays."""

import torch
from torch import Tensor

from dtape_cli.diffusion.unet.denoiser import Network
from dtape_cli.errors import first_line, is_out_of_memory
from dtape_cli.progress import log

MOST_ERROR = 0.05  # relative; half precision alone gives a hundredth


class Compiled:
    def __init__(self, plain: Network) -> None:
        self._plain = plain
        self._chosen: dict[bool, Network] = {}  # with a gradient, and without

    def _try_compiling(self, x: Tensor, t: Tensor) -> Network:
        try:
            compiled: Network = torch.compile(self._plain, dynamic=False)
            found = compiled(x, t)
            if x.requires_grad:  # the backward pass is compiled only now
                torch.autograd.grad(found.sum(), x)
            expected = self._plain(x.detach(), t)
            if not (found - expected).norm() <= MOST_ERROR * expected.norm():
                raise ArithmeticError("its output strays from the plain UNet's")
        except Exception as error:  # Triton or a C compiler may be missing
            if is_out_of_memory(error):
                raise
            log.info(f"torch.compile failed ({first_line(error)}): going on without it.")
            return self._plain
        return compiled

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        if x.requires_grad not in self._chosen:
            self._chosen[x.requires_grad] = self._try_compiling(x, t)
        return self._chosen[x.requires_grad](x, t)
