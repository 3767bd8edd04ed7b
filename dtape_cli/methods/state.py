"""A method's state: all that later steps depend on, as tensors and plain values."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from dtape_cli.methods.base import Method

State = dict[str, Any]

NOT_STATE = frozenset([*vars(nn.Module()), "is_learning", "frozen_logits"])


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


def _is_constant(value: object) -> bool:
    return callable(value) or getattr(getattr(value, "__dataclass_params__", None), "frozen", False)


def copied(value: Any, device: torch.device | None = None) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        return {key: copied(item, device) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(copied(item, device) for item in value)
    return value


def _names(method: Method, without: Collection[str]) -> Collection[str]:
    """A subclass may have added to the state that its parent declared, so only its own word counts."""
    declared = vars(type(method)).get("state")
    if isinstance(declared, tuple):
        return {*declared, "parts_in_use"} - {*without}
    return {*vars(method), *method._modules, *method._parameters, *method._buffers} - NOT_STATE


def _attributes(method: Method, without: Collection[str] = ()) -> dict[str, Any]:
    names = _names(method, without)
    return {name: value for name, value in vars(method).items() if name in names}


def _tensors(method: Method, without: Collection[str]) -> dict[str, Any]:
    """Parameters and buffers, by their keys in the method's state_dict."""
    names = _names(method, without)
    if names == {"parts_in_use"}:
        return {}
    return {key: value for key, value in method.state_dict(keep_vars=True).items() if key.partition(".")[0] in names}


def unstorable(method: Method) -> list[str]:
    """Attributes that its state leaves out, though they may change."""
    return [
        name
        for name, value in _attributes(method).items()
        if not (isinstance(value, torch.optim.Optimizer) or _is_plain(value) or _is_constant(value))
    ]


def get_state(method: Method, without: Collection[str] = ()) -> State:
    """Not a copy."""
    tensors, attributes = _tensors(method, without), _attributes(method, without)
    parameters = {key: value for key, value in tensors.items() if isinstance(value, nn.Parameter)}
    optimisers = {name: value for name, value in attributes.items() if isinstance(value, torch.optim.Optimizer)}
    return {
        "models": {key: value.detach() if isinstance(value, Tensor) else value for key, value in tensors.items()},
        "gradients": {key: value.grad for key, value in parameters.items() if value.grad is not None},
        "optimisers": {name: optimiser.state_dict() for name, optimiser in optimisers.items()},
        "attributes": {name: value for name, value in attributes.items() if _is_plain(value)},
    }


@torch.no_grad()
def set_state(method: Method, state: State, without: Collection[str] = ()) -> None:
    for key, tensor in _tensors(method, without).items():
        saved = state["models"][key]
        if isinstance(tensor, Tensor) and tensor.shape != saved.shape:  # a buffer that grows
            tensor.data = tensor.new_empty(saved.shape)
        if isinstance(tensor, nn.Parameter):
            gradient = state["gradients"].get(key)
            tensor.grad = None if gradient is None else torch.empty_like(tensor).copy_(gradient)
    if state["models"]:  # loading nothing would still visit every layer
        method.load_state_dict(state["models"], strict=False)
    for name, saved in state["optimisers"].items():
        getattr(method, name).load_state_dict(saved)
    for name, value in _attributes(method, without).items():
        if name not in state["attributes"] and name != "parts_in_use" and _is_plain(value):
            delattr(method, name)  # a later step made it
    vars(method).update(copied(state["attributes"], method.model.mean.device))
