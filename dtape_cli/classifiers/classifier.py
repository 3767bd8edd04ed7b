"""The one form in which methods see a model."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from dtape_cli.classifiers.preprocessing import Preprocessing
from dtape_cli.datasets.pixels import LUMA
from dtape_cli.errors import UserError, first_line, is_out_of_memory

SMALLER = 5 / 7  # of its own size, at which a classifier that takes them may be shown images


def unwrap(net: nn.Module) -> nn.Module:
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in net.modules()):
        raise UserError("The classifier is TorchScript, whose layers cannot be adapted. Give the original nn.Module.")
    while isinstance(net, nn.DataParallel) or hasattr(net, "_orig_mod"):  # the second is torch.compile's wrapper
        net = next(net.children())
    return net


def _logits_in(output: Any, count: int) -> Tensor:
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        found = f"a {type(logits).__name__}"
    elif logits.ndim < 2 or logits.shape[1] < 2 or logits.shape[0] != count or logits[0].numel() != logits.shape[1]:
        found = f"shape {tuple(logits.shape)} for {count} images"
    else:
        return logits.flatten(1)
    raise UserError(
        f"The classifier returns {found}. Make it return logits of shape (N, classes), or an object with `.logits`; "
        "a single logit z becomes two as (0, z)."
    )


class Classifier(nn.Module):
    """Maps float RGB in [0, 1], NCHW, to fp32 logits. Normalisation, memory layout and precision stay in here."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, mean: Sequence[float] = (0,), std: Sequence[float] = (1,)) -> None:
        super().__init__()
        self.net = unwrap(net)
        self.net.eval()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.empty(0), persistent=False)
        self.normalise_by(mean, std)
        self.use_bf16 = False
        self.preprocessing: Preprocessing | None = None  # where it was loaded with one
        self.outputs: list[int] | None = None  # those of the network that count, if not all do
        # What `inspect` finds out.
        self.size = 0
        self.classes = 0
        self.head: str | None = None
        self.layout = torch.contiguous_format
        self.is_grey = False
        self.takes_one_image = True  # not if it squeezes the batch away
        self.takes_smaller_images = False
        self.takes_bf16 = True
        self.has_gradients = True
        self.bytes_kept = 0  # an image, of the activations that a backward pass needs
        self.bytes_of_largest = 0  # among those
        self.is_random = False  # even in eval mode
        self.needs_input_gradient = False  # reentrant checkpointing gives its layers no gradient without one
        self.stray_layer: str | None = None  # one that runs, but is no part of the module

    def normalise_by(self, mean: Sequence[float], std: Sequence[float]) -> None:
        if {len(mean), len(std)} - {1, 3}:
            raise UserError("`mean` and `std` each take one value, or three.")
        self.normalises = any(mean) or any(value != 1 for value in std)
        self.mean = self.mean.new_tensor(mean).view(-1, 1, 1)
        self.std = self.std.new_tensor(std).view(-1, 1, 1)

    def restrict(self, outputs: Sequence[int]) -> None:
        """From now on these outputs, in this order, are its only classes."""
        if (
            len(set(outputs)) != len(outputs)
            or len(outputs) < 2
            or not 0 <= min(outputs) <= max(outputs) < self.classes
        ):
            raise UserError(f"Give `class_subset` two or more of the classifier's {self.classes} classes, each once.")
        self.outputs, self.classes = list(outputs), len(outputs)

    def _prepare(self, x: Tensor) -> Tensor:
        mean, std = self.mean, self.std
        if self.is_grey:
            x = LUMA[0] * x[:, :1] + LUMA[1] * x[:, 1:2] + LUMA[2] * x[:, 2:]
            mean, std = mean.mean(), std.mean()
        if self.normalises:
            x = (x - mean) / std
        if len(x) == 1 and not self.takes_one_image:
            x = x.repeat(2, 1, 1, 1)
        if self.needs_input_gradient and torch.is_grad_enabled() and not x.requires_grad:
            x = x.detach().requires_grad_(any(weights.requires_grad for weights in self.parameters()))
        return x.clone(memory_format=self.layout)  # some networks change their input in place

    def forward(self, x: Tensor) -> Tensor:
        prepared = self._prepare(x)
        try:
            with torch.autocast(x.device.type, torch.bfloat16) if self.use_bf16 else nullcontext():
                output = self.net(prepared)
        except Exception as error:  # the user's own code
            if is_out_of_memory(error) or isinstance(error, UserError):
                raise
            raise UserError(
                f"The classifier fails on a batch of shape {tuple(prepared.shape)} ({first_line(error)}). "
                "It must take any number of images, NCHW; `size` sets their side."
            ) from error
        logits = _logits_in(output, len(prepared))[: len(x)].to(x.dtype)
        return logits if self.outputs is None else logits[:, self.outputs]

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features are the input of the head: the last linear or convolutional layer with one output a class."""
        if self.head is None:
            raise UserError(
                "This needs the classifier's features, and it has no nn.Linear or nn.Conv2d with one output a class."
            )
        head = self.net.get_submodule(self.head)
        inputs: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            logits = self(x)
        features = inputs[-1].mean((2, 3)) if isinstance(head, nn.Conv2d) else inputs[-1].flatten(1)
        return features[: len(x)].float(), logits
