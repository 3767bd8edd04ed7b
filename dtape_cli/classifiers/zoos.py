"""Architectures from timm, torchvision, transformers and RobustBench, with the preprocessing that each states."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dtape_cli.classifiers.huggingface import load_transformers_model
from dtape_cli.classifiers.matching import find_tensor
from dtape_cli.classifiers.preprocessing import IMAGENET, Stated, stated_by
from dtape_cli.classifiers.weights import Checkpoint
from dtape_cli.datasets.names import CIFAR10_CLASSES, CIFAR_SIZE
from dtape_cli.downloading import refuse_error_page
from dtape_cli.errors import UserError, explained, first_line, require_choice

Built = tuple[nn.Module, Stated]

THREAT_MODELS = ("corruptions", "Linf", "L2")
ROBUSTBENCH_PREPROCESSING: dict[str | None, Stated] = {  # by that package's names; its models normalise inside
    "Res256Crop224": {"size": 224, "crop": 224 / 256, "interpolation": "bilinear"},
    "BicubicRes256Crop224": {"size": 224, "crop": 224 / 256},
    "Res224": {"size": 224, "interpolation": "bilinear"},
    None: {"size": CIFAR_SIZE},
}
MARKER = 997  # a number of classes that no other layer has as its width


class Request(NamedTuple):
    name: str
    checkpoint: Checkpoint | None
    size: int | None  # where the user or a saved model gives one
    folder: Path  # for downloads


def _shaped_like(build: Callable[..., nn.Module], checkpoint: Checkpoint, channels: str | None = None) -> nn.Module:
    """Fine-tuned checkpoints have their own number of classes, and some their own number of channels."""
    net = build(num_classes=MARKER)
    weights = {name: value for name, value in net.named_parameters() if value.ndim > 1}
    heads = [name for name, value in weights.items() if len(value) == MARKER]
    head = find_tensor(checkpoint, net, heads[-1]) if heads else None
    shape = {} if head is None else {"num_classes": len(head)}
    first = next((name for name, value in weights.items() if value.ndim == 4), "")
    stem = find_tensor(checkpoint, net, first)
    if channels and stem is not None and stem.shape[1:2] == (1,) and weights[first].shape[1] == 3:
        shape[channels] = 1
    return build(**shape)


def _pretrained(name: str, load: Callable[[], nn.Module]) -> nn.Module:
    try:
        with redirect_stdout(sys.stderr):
            return load()
    except Exception as error:  # each zoo lets its own HTTP library's errors through
        raise UserError(
            f"Cannot get the pretrained weights of {name} ({first_line(error)}). Check the network, or give `weights`."
        ) from error


def from_timm(request: Request) -> Built:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import timm

    name = request.name
    build = partial(timm.create_model, name)
    if name.startswith(("hf-hub:", "hf_hub:")):
        config: Any = _pretrained(name, build).pretrained_cfg
    else:
        require_choice("timm model", name, timm.list_pretrained() if "." in name else timm.list_models())
        config = (timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
    is_resized = config.get("fixed_input_size") and request.size not in (None, config["input_size"][-1])
    if is_resized:
        build = partial(build, img_size=request.size)
        with explained(f"{name} cannot be built for {request.size} pixels", "Leave out `size`."):
            build()
    if request.checkpoint is None:
        net = _pretrained(name, lambda: build(pretrained=True))
    else:
        net = _shaped_like(build, request.checkpoint, channels="in_chans")
    return net, stated_by(net)


def from_torchvision(request: Request) -> Built:
    from torchvision import models

    name, _, version = request.name.partition(".")
    require_choice("torchvision classifier", name, models.list_models(models))
    versions = models.get_model_weights(name).__members__
    require_choice(f"weights of {name}", version or "DEFAULT", versions)
    published = versions[version or "DEFAULT"]
    build = partial(models.get_model, name)
    if request.checkpoint is None:
        net = _pretrained(name, lambda: build(weights=published))
    else:
        if name in ("googlenet", "inception_v3"):  # as torchvision builds them for their published weights
            build = partial(build, transform_input=True, aux_logits=False, init_weights=False)
        if name.startswith("vit_"):
            build = partial(build, image_size=request.size or published.meta["min_size"][0])
        net = _shaped_like(build, request.checkpoint)
    preset = published.transforms()
    size = preset.crop_size[0]
    framing = {"crop": size / preset.resize_size[0], "interpolation": preset.interpolation.value}
    return net, {"size": size, "mean": preset.mean, "std": preset.std, "class_names": IMAGENET, **framing}


def _plain_data_only() -> AbstractContextManager[None]:
    """Let RobustBench's torch.load also build what training scripts save beside their weights."""
    builders = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
    modules = ("numpy.core.multiarray", "numpy._core.multiarray")  # before and since NumPy 2
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefdU"]
    renamed: list[Any] = [(builder, f"{module}.{name}") for module in modules for name, builder in builders.items()]
    path_modules = ("pathlib", "pathlib._local")  # the second is Python 3.13's
    paths: list[Any] = [(PurePath, f"{module}.{kind}Path") for module in path_modules for kind in ("Posix", "Windows")]
    return torch.serialization.safe_globals([argparse.Namespace, *paths, np.ndarray, np.dtype, *dtypes, *renamed])


def import_robustbench() -> Any:
    """Its release imports `autoattack`, which its own dependency installs as `pyautoattack`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            for suffix in ("", ".state"):
                sys.modules.setdefault(f"autoattack{suffix}", importlib.import_module(f"pyautoattack{suffix}"))
            return importlib.import_module("robustbench")
    except ImportError as error:
        raise UserError(
            f"This model needs the robustbench extra ({first_line(error)}). In dtape's checkout, run "
            "pip install '.[robustbench]'."
        ) from error


def from_robustbench(request: Request) -> Built:
    """[DATASET/[THREAT/]]NAME. The dataset is cifar10 unless given; the threat, the first with that name."""
    robustbench = import_robustbench()
    *place, name = request.name.split("/")
    folder = request.folder
    dataset, threats = (place or ["cifar10"])[0], place[1:] or THREAT_MODELS
    zoo = {key.value: value for key, value in robustbench.model_zoo.model_dicts.items()}
    require_choice("RobustBench dataset", dataset, zoo)
    by_threat = {threat.value: entries for threat, entries in zoo[dataset].items() if threat.value in threats}
    require_choice(f"RobustBench model for {dataset}", name, [n for entries in by_threat.values() for n in entries])
    threat = next(threat for threat in threats if name in by_threat.get(threat, ()))
    entry = by_threat[threat][name]
    preprocessing = ROBUSTBENCH_PREPROCESSING.get(entry.get("preprocessing"))
    if preprocessing is None:
        raise UserError(f"{name} needs the preprocessing {entry['preprocessing']}, which dtape does not have.")
    if request.checkpoint is None:
        refuse_error_page(folder / dataset / threat / f"{name}.pt")
        with _plain_data_only():
            net = _pretrained(name, lambda: robustbench.load_model(name, folder, dataset=dataset, threat_model=threat))
    else:
        net = entry["model"]()
        if unsaved := {"mu", "sigma"} & net.state_dict().keys():  # constants that its checkpoints leave out
            net._non_persistent_buffers_set |= unsaved - {key.rpartition(".")[2] for key in request.checkpoint.tensors}
    names = {"cifar10": CIFAR10_CLASSES, "imagenet": IMAGENET}.get(dataset, ())
    return net, preprocessing | {"mean": [0.0], "std": [1.0], "class_names": names}


def from_transformers(request: Request) -> Built:
    name = os.path.expanduser(request.name)  # noqa: PTH111 (a Path would turn a Hub name's slash on Windows)
    net = load_transformers_model(name, request.checkpoint is not None)
    return net, stated_by(net)


ZOOS = {"hf": from_transformers, "timm": from_timm, "torchvision": from_torchvision, "robustbench": from_robustbench}
