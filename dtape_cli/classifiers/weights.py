"""Reading checkpoints without running their code, and writing adapted models."""

import argparse
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from dtape_cli.downloading import refuse_error_page
from dtape_cli.errors import UserError, first_line, require_known_version

FORMAT_VERSION = 1
METADATA_KEY = "dtape"
CONTAINER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights", "last")
WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")

Weights = dict[str, Tensor]


@contextmanager
def plain_data_only() -> Iterator[None]:
    """Let torch.load(weights_only=True) also build what training scripts save beside their weights."""
    builders = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")  # before and since NumPy 2
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefdU"]
    renamed: list[Any] = [(builder, f"{module}.{name}") for module in modules for name, builder in builders.items()]
    path_modules = ("pathlib", "pathlib._local")  # the second is Python 3.13's
    paths: list[Any] = [(PurePath, f"{module}.{kind}Path") for module in path_modules for kind in ("Posix", "Windows")]
    with torch.serialization.safe_globals([argparse.Namespace, *paths, np.ndarray, np.dtype, *dtypes, *renamed]):
        yield


def _find_weights(content: object, path: Path) -> Weights:
    def is_weights(value: object) -> bool:
        return isinstance(value, Mapping) and bool(value) and all(isinstance(v, Tensor) for v in value.values())

    if isinstance(content, Mapping):
        if is_weights(content):
            return dict(content)
        nested = [key for key, value in content.items() if is_weights(value)]
        if chosen := [key for key in CONTAINER_KEYS if key in nested] or (nested if len(nested) == 1 else []):
            return dict(content[chosen[0]])
        if nested:
            raise UserError(f"{path} holds several sets of weights ({', '.join(nested)}). Save the one to use alone.")
    raise UserError(f"{path} holds no weights. Save them with torch.save(model.state_dict(), path).")


def read_weights(path: Path) -> tuple[Weights, dict[str, Any]]:
    """The tensors; and, if dtape saved them, the preprocessing that goes with them."""
    if not path.is_file():
        raise UserError(f"The weights {path} do not exist. Check the path.")
    refuse_error_page(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # --save-model writes this format under any name
    try:
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as opened:
                saved = json.loads((opened.metadata() or {}).get(METADATA_KEY, "{}"))
                content = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
        else:
            with plain_data_only():
                saved, content = {}, torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        objects = str(error).partition("Unsupported global: GLOBAL ")[2].split(" ")[0]
        cause = f"it holds a {objects}, and loading that could run code" if objects else first_line(error)
        raise UserError(
            f"Cannot read the weights {path} ({cause}). Copy the file again, or save model.state_dict() alone."
        ) from error
    require_known_version(path, saved.get("format_version", 0), FORMAT_VERSION)
    return _find_weights(content, path), saved


def strip_wrappers(weights: Weights, wanted: set[str]) -> Weights:
    """Remove the prefixes that DataParallel, torch.compile and training frameworks add."""
    while not wanted & weights.keys():
        shared = [prefix for prefix in WRAPPER_PREFIXES if all(key.startswith(prefix) for key in weights)]
        if not shared:
            break
        weights = {key.removeprefix(shared[0]): value for key, value in weights.items()}
    return weights


def load_weights(net: nn.Module, weights: Weights, path: Path) -> None:
    try:
        net.load_state_dict(strip_wrappers(weights, set(net.state_dict())))
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:240]
        raise UserError(f"{path} does not fit this model ({cause}). Give --model its architecture.") from error


def serialise_weights(net: nn.Module, preprocessing: dict[str, Any]) -> bytes:
    tensors = {key: value.detach().cpu().contiguous().clone() for key, value in net.state_dict().items()}
    metadata = {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **preprocessing})}
    return safetensors.torch.save(tensors, metadata)
