"""Reading the sets of tensors in a checkpoint, and writing adapted models."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypedDict

import safetensors.torch
import torch
from msgspec import Meta, convert
from torch import Tensor, nn

from dtape_cli.classifiers.unpickling import load_checkpoint
from dtape_cli.downloading import refuse_error_page
from dtape_cli.errors import UserError, first_line, require_known_version
from dtape_cli.limits import LARGEST_SIZE

FORMAT_VERSION = 1
METADATA_KEY = "dtape"
DEEPEST = 40  # levels of nesting; a pickled module takes one for each of its own

Weights = dict[str, Tensor]
Channels = Annotated[list[float], Meta(min_length=1, max_length=3)]


class SavedPreprocessing(TypedDict, total=False):
    size: Annotated[int, Meta(ge=1, le=LARGEST_SIZE)]
    mean: Channels
    std: Channels
    crop: float
    interpolation: str
    squash: bool
    rounds_down: bool


@dataclass
class Checkpoint:
    path: Path
    tensors: Weights  # from every level, with the keys that lead to each joined by dots
    saved: dict[str, Any]  # the preprocessing, if dtape wrote the file


def _tensors_in(content: Any, prefix: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield prefix.replace("_orig_mod.", "").removesuffix("."), content
        return
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    if not isinstance(content, Mapping) or id(content) in above or len(above) > DEEPEST:
        return
    if isinstance(content.get("_modules"), Mapping):  # a whole module, pickled
        parts = [content.get(part) for part in ("_parameters", "_buffers", "_modules")]
        items = [item for part in parts if isinstance(part, Mapping) for item in part.items()]
    else:
        items = list(content.items())
    for key, value in items:
        yield from _tensors_in(value, f"{prefix}{key}.", (*above, id(content)))


def read_weights(path: Path) -> Checkpoint:
    if not path.is_file():
        raise UserError(f"The weights {path} do not exist. Check the path.")
    refuse_error_page(path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # dtape writes this format under any name
    try:
        if is_safetensors:
            with safetensors.safe_open(path, "pt") as opened:
                saved = json.loads((opened.metadata() or {}).get(METADATA_KEY, "{}"))
                require_known_version(path, saved.pop("format_version", 0), FORMAT_VERSION)
                saved = dict(convert(saved, SavedPreprocessing))
                content = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
        else:
            saved, content = {}, load_checkpoint(path)
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(
            f"Cannot read the weights {path} ({first_line(error)}). Copy the file again, or save model.state_dict()."
        ) from error
    tensors = dict(_tensors_in(content, ""))
    if not tensors:
        raise UserError(f"{path} holds no weights. Save them with torch.save(model.state_dict(), path).")
    return Checkpoint(path, tensors, saved)


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def serialise_weights(net: nn.Module, preprocessing: dict[str, Any]) -> bytes:
    state = {key: value for key, value in net.state_dict().items() if isinstance(value, Tensor)}
    tensors = {key: value.detach().cpu().contiguous().clone() for key, value in state.items()}
    metadata = {METADATA_KEY: json.dumps({"format_version": FORMAT_VERSION, **preprocessing})}
    return safetensors.torch.save(tensors, metadata)
