"""Trying a classifier on a few images, to learn how it must be run and to refuse what would run wrongly."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from dtape_cli.classifiers.classifier import SMALLER, Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.devices import has_fast_bf16
from dtape_cli.errors import UserError, is_out_of_memory

RESHAPES = ("View", "Squeeze", "Reshape", "UnsafeView", "Slice", "Alias", "Clone", "ToCopy", "Permute")  # in autograd


@contextmanager
def layers_that_run() -> Iterator[list[nn.Module]]:
    """Every module that is called inside the block, in order, whoever owns it."""
    layers: list[nn.Module] = []
    thread = threading.get_ident()

    def note(layer: nn.Module, _: Any) -> None:
        if threading.get_ident() == thread:
            layers.append(layer)

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield layers


def _try(model: Classifier, x: Tensor) -> Tensor | None:
    """The logits, if it gives finite ones."""
    try:
        logits: Tensor = model(x)
    except UserError:
        return None
    return logits if logits.isfinite().all() else None


def _works(model: Classifier, x: Tensor) -> bool:
    return _try(model, x) is not None


def _find_channels(model: Classifier, trial: Tensor) -> Tensor | None:
    """Returns the logits, if it gives any in colour or in grey."""
    logits = _try(model, trial)
    if logits is None:
        model.is_grey = True
        logits = _try(model, trial)
        model.is_grey = logits is not None
    return logits


def _require_logits(logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise UserError("The classifier returns NaN or infinite values. Check its weights.")
    if (logits >= 0).all() and ((logits.sum(1) - 1).abs() < 1e-4).all():
        raise UserError("The classifier returns probabilities, and dtape needs logits. Remove its final softmax.")
    node = logits.grad_fn
    while node is not None and node.name().startswith(RESHAPES):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith("Sigmoid"):
        raise UserError("The classifier returns probabilities, and dtape needs logits. Remove its final sigmoid.")


def _find_head(model: Classifier, ran: list[nn.Module]) -> None:
    names = {layer: name for name, layer in model.net.named_modules()}
    for layer in ran:
        if layer in names and isinstance(layer, nn.Linear | nn.Conv2d):
            width = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
            if width == model.classes:
                model.head = names[layer]


@contextmanager
def _inputs_of_absent_heads(model: Classifier) -> Iterator[list[Tensor]]:
    """A backbone has nn.Identity where its head was, and returns what reaches that."""
    features: list[Tensor] = []
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Identity) and name.endswith((".fc", ".head", ".classifier")):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])))
        yield features


def _require_head(model: Classifier, output: Tensor, features: list[Tensor]) -> None:
    if features and torch.equal(features[-1].flatten(), output.flatten()):
        raise UserError(
            f"The model has no classification head: it returns {model.classes} features, and no logits. "
            "Give it a trained head, or give `weights` a fine-tuned checkpoint."
        )


def _graph(output: Tensor) -> set[Any]:
    found, unseen = set(), [output.grad_fn]
    while unseen:
        node = unseen.pop()
        if node is not None and node not in found:
            found.add(node)
            unseen += [earlier for earlier, _ in node.next_functions]
    return found


def _measure_activations(model: Classifier, trial: Tensor) -> None:
    sizes: dict[int, int] = {}
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.parameters()}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() not in weights:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // len(trial)
        return tensor.detach()

    with suppress(UserError), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
        model(trial.clone().requires_grad_())
    model.bytes_kept, model.bytes_of_largest = sum(sizes.values()), max(sizes.values(), default=0)


def _try_gradients(model: Classifier, trial: Tensor) -> Tensor:
    """Returns logits with their graph, where the model gives one."""
    x = trial.clone().requires_grad_()
    try:
        with torch.enable_grad():
            logits: Tensor = model(x)
            model.needs_input_gradient = any(node.name().startswith("Checkpoint") for node in _graph(logits))
            if logits.requires_grad:
                logits.sum().backward()
            return logits
    except (RuntimeError, UserError) as error:
        if is_out_of_memory(error):
            raise
        model.has_gradients = False
        return model.forward(trial)


def _set_layout(model: Classifier, layout: torch.memory_format) -> None:
    model.layout = layout
    for layer in model.net.modules():
        if isinstance(layer, nn.Conv2d):
            for weights in layer.parameters(recurse=False):
                if weights.ndim == 4:
                    weights.data = weights.data.clone(memory_format=layout)


def _find_stray_layer(model: Classifier, trial: Tensor) -> None:
    """Layers in a plain list or a global would be left out of adaptation, unnoticed."""
    try:
        copied = frozen_copy(model)
    except UserError:
        return  # a method that needs a copy says so
    with layers_that_run() as ran:
        copied(trial)
    own = set(copied.modules())
    for layer in ran:
        if layer not in own and next(layer.parameters(recurse=False), None) is not None:
            model.stray_layer = type(layer).__name__


@torch.no_grad()
def inspect(model: Classifier, size: int) -> None:
    device = model.mean.device
    trial = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)
    pair, single = trial[:2], trial[:1]  # every command waits for these passes
    with warnings.catch_warnings(action="ignore"):
        first = _find_channels(model, trial)
        with layers_that_run() as ran, _inputs_of_absent_heads(model) as features:
            logits = model(trial)
        model.requires_grad_(False)  # now that lazy layers have their weights
        model.size, model.classes = size, logits.shape[1]
        _require_logits(logits)
        model.is_random = first is None or not torch.allclose(first, logits, rtol=1e-4, atol=1e-6)
        _require_logits(_try_gradients(model, pair))
        if model.has_gradients:
            _measure_activations(model, pair)
        _require_head(model, logits, features)
        _find_head(model, ran)
        model.takes_one_image = _works(model, single)
        _find_stray_layer(model, single)
        side = round(size * SMALLER)
        model.takes_smaller_images = _works(model, pair[..., :side, :side])

        if device.type != "mps":
            _set_layout(model, torch.channels_last)
            if not _works(model, pair):  # .view() on a feature map needs the default layout
                _set_layout(model, torch.contiguous_format)
        if has_fast_bf16(device):
            model.use_bf16 = True
            model.takes_bf16 = _works(model, pair)
            model.use_bf16 = False
