"""From a --model spec to a checked classifier."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtape_cli import assets
from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.compact import CompactNet
from dtape_cli.classifiers.weights import load_weights, read_weights
from dtape_cli.classifiers.wide_resnet import WideResNet
from dtape_cli.classifiers.zoos import ZOOS
from dtape_cli.datasets.names import CIFAR10_CLASSES, CIFAR_SIZE
from dtape_cli.digests import digest_of
from dtape_cli.errors import UserError, first_line
from dtape_cli.user_code import is_file_spec, load_from_file, short_spec

STANDARD = "robustbench:Standard"
STANDARD_FILE = Path("cifar10/corruptions/Standard.pt")
ROBUSTBENCH_MODELS = Path("models")  # where that package keeps its downloads, beside the working directory


@dataclass
class LoadedClassifier:
    model: Classifier
    name: str
    digest: str
    preprocessing: dict[str, Any]  # size, mean and std
    class_names: Sequence[str]

    @property
    def size(self) -> int:
        return int(self.preprocessing["size"])

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "digest": self.digest, "classes": self.model.classes, **self.preprocessing}


def find_standard(models: Path) -> Path | None:
    return next((path for place in (models, ROBUSTBENCH_MODELS) if (path := place / STANDARD_FILE).exists()), None)


def _from_factory(spec: str) -> tuple[nn.Module, str]:
    factory, code_digest = load_from_file(spec)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # one spec is one model, even where some layers start at random
            net = factory()
    except Exception as error:
        raise UserError(
            f"Calling {spec} failed ({type(error).__name__}: {first_line(error)}). It must take no arguments."
        ) from error
    if not isinstance(net, nn.Module):
        raise UserError(f"{spec} returned a {type(net).__name__}. Make it return a torch.nn.Module.")
    return net, code_digest


def _weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def load_classifier(
    spec: str,
    weights: Path | None = None,
    overrides: dict[str, Any] | None = None,
    models: Path = ROBUSTBENCH_MODELS,
    device: torch.device | str = "cpu",
) -> LoadedClassifier:
    """Size, mean and std come from `overrides`, else from weights that dtape saved, else from the model's zoo."""
    name = short_spec(spec) + (f" with {weights.name}" if weights else "")
    if spec == assets.EMBEDDED:
        weights = weights or assets.CLASSIFIER
    elif spec == STANDARD and not (weights := weights or find_standard(models)):
        raise UserError(f"{models / STANDARD_FILE} does not exist. Run `dtape fetch wrn-28-10`, or give --weights.")
    tensors, saved = read_weights(weights) if weights else (None, {})

    net: nn.Module
    stated: dict[str, Any] = {}
    zoo, _, member = spec.partition(":")
    architecture = spec
    if spec in (assets.EMBEDDED, STANDARD):
        net, stated = WideResNet() if spec == STANDARD else CompactNet(), {"class_names": CIFAR10_CLASSES}
    elif is_file_spec(spec):
        net, code_digest = _from_factory(spec)
        architecture = f"{code_digest}:{spec.rpartition(':')[2]}"
    elif zoo in ZOOS and member:
        net, stated = ZOOS[zoo](member, tensors, models)
    else:
        raise UserError(
            f"Unknown model '{spec}'. Give FILE.py:FACTORY, timm:NAME, torchvision:NAME, robustbench:NAME or "
            f"{assets.EMBEDDED}; a checkpoint goes in --weights."
        )

    config: dict[str, Any] = {"size": CIFAR_SIZE, "mean": [0.0], "std": [1.0]} | stated | saved | (overrides or {})
    preprocessing = {"size": config["size"], "mean": list(config["mean"]), "std": list(config["std"])}
    model = Classifier(net.float(), config["mean"], config["std"])
    if weights and tensors:
        load_weights(model.net, tensors, weights)
    digest = digest_of([architecture, config["size"], _weights_digest(model)])
    model.to(device).inspect(config["size"])
    return LoadedClassifier(model.requires_grad_(False), name, digest, preprocessing, config.get("class_names", ()))
