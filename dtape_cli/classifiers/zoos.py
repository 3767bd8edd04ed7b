"""Architectures from timm, torchvision and RobustBench, with the preprocessing that each states."""

import importlib
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from torch import nn

from dtape_cli.classifiers.weights import Weights, plain_data_only, strip_wrappers
from dtape_cli.datasets.names import CIFAR10_CLASSES
from dtape_cli.downloading import refuse_error_page
from dtape_cli.errors import UserError, first_line, require_choice

Built = tuple[nn.Module, dict[str, Any]]  # the network; and any of size, mean, std and class_names

ROBUSTBENCH_DATASETS: dict[str, dict[str, Any]] = {
    "cifar10": {"class_names": CIFAR10_CLASSES},
    "imagenet": {"size": 224},
}
THREAT_MODELS = ("corruptions", "Linf", "L2")


def _with_saved_head(build: Callable[..., nn.Module], weights: Weights) -> nn.Module:
    """Fine-tuned checkpoints have their own number of classes."""
    net = build()
    expected = net.state_dict()
    head = [key for key in expected if key.endswith("weight")][-1]
    saved = strip_wrappers(weights, set(expected)).get(head)
    return net if saved is None or len(saved) == len(expected[head]) else build(num_classes=len(saved))


def _pretrained(name: str, load: Callable[[], nn.Module]) -> nn.Module:
    try:
        with redirect_stdout(sys.stderr):
            return load()
    except Exception as error:  # each zoo lets its own HTTP library's errors through
        raise UserError(
            f"Cannot get the pretrained weights of {name} ({first_line(error)}). Check the network, or give --weights."
        ) from error


def from_timm(name: str, weights: Weights | None, _: Path) -> Built:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import timm

    require_choice("timm model", name, timm.list_pretrained() if "." in name else timm.list_models())
    if weights is None:
        net = _pretrained(name, lambda: timm.create_model(name, pretrained=True))
    else:
        net = _with_saved_head(lambda **head: timm.create_model(name, **head), weights)
    config = timm.data.resolve_model_data_config(net)
    return net, {"size": config["input_size"][-1], "mean": config["mean"], "std": config["std"]}


def from_torchvision(name: str, weights: Weights | None, _: Path) -> Built:
    from torchvision import models

    require_choice("torchvision classifier", name, models.list_models(models))
    published = models.get_model_weights(name).DEFAULT
    if weights is None:
        net = _pretrained(name, lambda: models.get_model(name, weights=published))
    else:
        net = _with_saved_head(lambda **head: models.get_model(name, **head), weights)
    preset = published.transforms()
    return net, {"size": preset.crop_size[0], "mean": preset.mean, "std": preset.std}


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


def from_robustbench(path: str, weights: Weights | None, folder: Path) -> Built:
    """`path` is [DATASET/[THREAT/]]NAME. The dataset is cifar10 unless given; the threat, the first with that name."""
    robustbench = import_robustbench()
    *place, name = path.split("/")
    dataset, threats = (place or ["cifar10"])[0], place[1:] or THREAT_MODELS
    zoo = {key.value: value for key, value in robustbench.model_zoo.model_dicts.items()}
    require_choice("RobustBench dataset", dataset, zoo)
    by_threat = {threat.value: entries for threat, entries in zoo[dataset].items() if threat.value in threats}
    require_choice(f"RobustBench model for {dataset}", name, [n for entries in by_threat.values() for n in entries])
    threat = next(threat for threat in threats if name in by_threat.get(threat, ()))
    if weights is None:
        refuse_error_page(folder / dataset / threat / f"{name}.pt")
        with plain_data_only():
            net = _pretrained(name, lambda: robustbench.load_model(name, folder, dataset=dataset, threat_model=threat))
    else:
        net = by_threat[threat][name]["model"]()
        if unsaved := {"mu", "sigma"} & net.state_dict().keys():  # constants that its checkpoints leave out
            net._non_persistent_buffers_set |= unsaved - {key.rpartition(".")[2] for key in weights}
    return net, ROBUSTBENCH_DATASETS.get(dataset, {})


ZOOS = {"timm": from_timm, "torchvision": from_torchvision, "robustbench": from_robustbench}
