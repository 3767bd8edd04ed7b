"""The one form in which methods see a model."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from dtape_cli.errors import UserError, first_line, is_out_of_memory


class Classifier(nn.Module):
    """Maps float RGB in [0, 1], NCHW, to fp32 logits. Normalisation, memory layout and precision stay in here."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, mean: Sequence[float] = (0,), std: Sequence[float] = (1,)) -> None:
        super().__init__()
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in net.modules()):
            raise UserError(
                "The classifier is TorchScript, whose layers cannot be adapted. Give the original nn.Module."
            )
        while isinstance(net, nn.DataParallel) or hasattr(net, "_orig_mod"):  # the second is torch.compile's wrapper
            net = next(net.children())
        self.net = net.eval()
        self.normalises = any(mean) or any(value != 1 for value in std)
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)
        self.layout = torch.contiguous_format
        self.use_bf16 = False
        self.classes = 0
        self._head: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.normalises:
            x = (x - self.mean) / self.std
        x = x.contiguous(memory_format=self.layout)
        with torch.autocast(x.device.type, torch.bfloat16) if self.use_bf16 else nullcontext():
            logits: Tensor = self.net(x)
        return logits.float() if self.use_bf16 else logits

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features are the input of the last nn.Linear that runs."""
        if self._head is None:
            raise UserError("This needs the classifier's features, the input of its last nn.Linear, and it has none.")
        inputs: list[Tensor] = []
        with self.net.get_submodule(self._head).register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            logits = self(x)
        return inputs[-1].flatten(1).float(), logits

    @torch.no_grad()
    def inspect(self, size: int) -> None:
        """Try the model on a few images: check its outputs, find its head, and pick the faster memory layout."""
        trial = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0)).to(self.mean.device)
        hooks = [
            layer.register_forward_pre_hook(lambda *_, name=name: setattr(self, "_head", name))
            for name, layer in self.net.named_modules()
            if isinstance(layer, nn.Linear)
        ]
        try:
            logits = self(trial)
        except Exception as error:  # the user's own code
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"The classifier fails on a batch of shape {tuple(trial.shape)} ({first_line(error)}). "
                "It must take RGB, NCHW; --size sets the side."
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(trial) or logits.shape[1] < 2:
            found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise UserError(f"The classifier returns {found}. Make it return one tensor of logits, (N, classes).")
        if not logits.isfinite().all():
            raise UserError("The classifier returns NaN or infinite values. Check its weights.")
        if (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all():
            raise UserError("The classifier returns probabilities, and dtape needs logits. Remove its final softmax.")
        self.classes = logits.shape[1]

        try:
            self._set_layout(torch.channels_last if trial.device.type != "mps" else torch.contiguous_format)
            self(trial)
        except RuntimeError:  # .view() on a feature map needs the default layout
            self._set_layout(torch.contiguous_format)

    def _set_layout(self, layout: torch.memory_format) -> None:
        self.layout = layout
        for layer in self.net.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.clone(memory_format=layout)
