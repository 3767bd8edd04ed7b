"""Copying a model whole, where `copy.deepcopy` alone would fail or stay tied to the original."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from dtape_cli.errors import explained


def _held_by(model: nn.Module) -> Iterator[Any]:
    """Attributes, and the items of those that are containers: hooks are kept in dictionaries."""
    for layer in model.modules():
        for value in vars(layer).values():
            yield value
            if isinstance(value, dict | list | tuple):
                yield from value.values() if isinstance(value, dict) else value


def _captured_by(function: FunctionType) -> Iterator[Any]:
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def _copy_closures(values: Iterable[Any], memo: dict[int, Any]) -> Iterator[FunctionType]:
    """Put a copy of each function in the memo, with nothing captured yet. Yields the originals."""
    for value in values:
        if isinstance(value, FunctionType) and id(value) not in memo:
            cells = tuple(CellType() for _ in value.__closure__ or ())
            memo[id(value)] = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
            yield value
            yield from _copy_closures(_captured_by(value), memo)


def _with_twins(value: Any, memo: dict[int, Any]) -> Any:
    """`deepcopy` hands a function back without looking in the memo. Containers are mended in place."""
    if isinstance(value, FunctionType):
        return memo.get(id(value), value)
    if type(value) is tuple:
        return tuple(_with_twins(item, memo) for item in value)
    if isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if isinstance(item, FunctionType):
                value[key] = _with_twins(item, memo)
    return value


def _deep(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return _with_twins(copy.deepcopy(value, memo), memo)
    except TypeError:  # a captured Python module, lock or file is shared
        return value


def copy_model[Module: nn.Module](model: Module, shared: Iterable[Tensor] = ()) -> Module:
    """Functions that captured the model's layers capture the copy's. `shared` tensors are not copied."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for value in _held_by(model):
        if isinstance(value, Tensor) and not value.is_leaf:  # as pruning and weight_norm leave them
            memo[id(value)] = value.detach().clone()
    functions = list(_copy_closures(_held_by(model), memo))
    with explained("The classifier cannot be copied", "Keep open files, locks and the like out of the module."):
        copied = copy.deepcopy(model, memo)
    for layer in copied.modules():
        vars(layer).update({name: _with_twins(value, memo) for name, value in vars(layer).items()})
    for function in functions:
        twin = memo[id(function)]
        twin.__defaults__ = _deep(function.__defaults__, memo)
        twin.__kwdefaults__ = _deep(function.__kwdefaults__, memo)
        for cell, new in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
            with suppress(ValueError):
                new.cell_contents = _deep(cell.cell_contents, memo)
    return copied


def frozen_copy[Module: nn.Module](model: Module) -> Module:
    return copy_model(model).requires_grad_(False)
