"""Reading a torch checkpoint without running any of it. Only tensors are built; other objects become dictionaries."""

import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: torch._utils._rebuild_tensor(*arguments[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
}


class _Inert(dict[Any, Any]):
    """Stands in for any object. It keeps the items and attributes that the object had, and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *_: Any, **__: Any) -> "_Inert":
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def extend(self, _: Any) -> None:
        pass

    append = add = extend


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Always a new object, since a pickle can set attributes on whatever it is handed.
        if build := BUILDERS.get(f"{module}.{name}"):
            return lambda *arguments: build(*arguments)
        return type(name, (_Inert,), {})


def load_checkpoint(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise ValueError("it is TorchScript")  # torch.load would hand it to the script interpreter
    reader = SimpleNamespace(
        __name__="tensors_only", Unpickler=_TensorsOnly, load=lambda file, **how: _TensorsOnly(file, **how).load()
    )
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", pickle_module=reader, weights_only=False)
