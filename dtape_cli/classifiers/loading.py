"""From a model's spec to a checked classifier."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtape_cli import assets
from dtape_cli.classifiers import huggingface
from dtape_cli.classifiers.classifier import Classifier, unwrap
from dtape_cli.classifiers.compact import CompactNet
from dtape_cli.classifiers.inspection import inspect
from dtape_cli.classifiers.matching import load_weights
from dtape_cli.classifiers.preprocessing import IMAGENET, Preprocessing, Stated, stated_by
from dtape_cli.classifiers.weights import read_weights, serialise_weights, weights_digest
from dtape_cli.classifiers.wide_resnet import WideResNet
from dtape_cli.classifiers.zoos import ZOOS, Request
from dtape_cli.datasets.class_names import IMAGENET_CLASSES, ClassNames, imagenet_names
from dtape_cli.datasets.names import CIFAR10_CLASSES, CIFAR_SIZE
from dtape_cli.digests import digest_of
from dtape_cli.errors import UserError, explained
from dtape_cli.files import Output
from dtape_cli.user_code import UserCode, is_file_spec, short_spec

STANDARD = "robustbench:Standard"
STANDARD_FILE = Path("cifar10/corruptions/Standard.pt")
ROBUSTBENCH_MODELS = Path("models")  # where that package keeps its downloads, beside the working directory
CIFAR10: Stated = {"size": CIFAR_SIZE, "mean": [0.0], "std": [1.0], "class_names": CIFAR10_CLASSES}


@dataclass
class LoadedClassifier:
    model: Classifier
    name: str
    digest: str
    preprocessing: Preprocessing
    stated_names: Sequence[str]
    normalisation_is_known: bool  # from the user, or from whoever published these very weights

    @property
    def size(self) -> int:
        return self.preprocessing.size

    def class_names(self, with_imagenet: bool) -> ClassNames | None:
        """Not those of a configuration whose head has since been replaced."""
        if self.stated_names == IMAGENET:
            return imagenet_names() if with_imagenet and self.model.classes == IMAGENET_CLASSES else None
        return ClassNames.listed(self.stated_names) if len(self.stated_names) == self.model.classes else None

    def saved_files(self, adapted: Classifier, outputs: list[Output]) -> list[tuple[Output, bytes]]:
        """For one file, or for those of a transformers folder."""
        if len(outputs) == 1:
            return [(outputs[0], serialise_weights(adapted.net, self.preprocessing.in_full()))]
        contents = huggingface.serialise_folder(adapted.net)
        return [(output, contents[output.path.name]) for output in outputs if output.path.name in contents]

    def describe(self) -> dict[str, Any]:
        identity = {"name": self.name, "digest": self.digest, "classes": self.model.classes}
        subset = {"class_subset": self.model.outputs} if self.model.outputs else {}
        return identity | self.preprocessing.describe() | subset


def find_standard(models: Path) -> Path | None:
    return next((path for place in (models, ROBUSTBENCH_MODELS) if (path := place / STANDARD_FILE).exists()), None)


def _call_factory(factory: Any, spec: str) -> nn.Module:
    if isinstance(factory, nn.Module):
        return factory
    with explained(f"{spec} cannot be called without arguments", "Name a function that takes none."):
        signature(factory).bind()
    with explained(f"Calling {spec} failed", "Mend it."):
        net = factory()
    if not isinstance(net, nn.Module):
        raise UserError(f"{spec} returned a {type(net).__name__}. Make it return a torch.nn.Module.")
    return net


def load_classifier(
    spec: str,
    weights: Path | None = None,
    overrides: Stated | None = None,
    models: Path = ROBUSTBENCH_MODELS,
    device: torch.device | str = "cpu",
    own_size: Callable[[], int] = lambda: CIFAR_SIZE,
) -> LoadedClassifier:
    """Preprocessing comes from `overrides`, else from weights that dtape saved, else from the model's configuration.

    `own_size` gives the images' own size, for a model that states none.
    """
    is_folder = spec.startswith(huggingface.PREFIX) and Path(spec.partition(":")[2]).expanduser().is_dir()
    name = f"hf:{Path(spec.partition(':')[2]).resolve().name}" if is_folder else short_spec(spec)
    name += f" with {weights.name}" if weights else ""
    is_published = weights is None and not is_file_spec(spec)
    if spec == assets.EMBEDDED:
        weights = weights or assets.CLASSIFIER
    elif spec == STANDARD and not (weights := weights or find_standard(models)):
        raise UserError(f"{models / STANDARD_FILE} does not exist. Run `dtape fetch wrn-28-10`, or give `weights`.")
    checkpoint = read_weights(weights) if weights else None
    given = (checkpoint.saved if checkpoint else {}) | (overrides or {})

    zoo, _, member = spec.partition(":")
    code = UserCode(spec) if is_file_spec(spec) else None
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        torch.default_generator.manual_seed(0)  # one spec is one model, even where some layers start at random
        if code:
            factory = code.load()
            stack.enter_context(code.running())
            torch.default_generator.manual_seed(0)
            net = unwrap(_call_factory(factory, spec)).float()
            stated = stated_by(net)
        elif spec in (assets.EMBEDDED, STANDARD):
            net, stated = WideResNet() if spec == STANDARD else CompactNet(), CIFAR10
        elif zoo in ZOOS and member:
            net, stated = ZOOS[zoo](Request(member, checkpoint, given.get("size"), models))
        else:
            raise UserError(
                f"Unknown model '{spec}'. Give FILE.py:FACTORY, timm:NAME, torchvision:NAME, hf:NAME, "
                f"robustbench:NAME or {assets.EMBEDDED}; a checkpoint goes in `weights`."
            )
        is_published &= "mean" in stated
        if zoo == "hf" and "size" not in stated and "mean" not in given:
            raise UserError(
                f"{member} has no preprocessor_config.json, so its preprocessing is unknown. Save its processor "
                "there, or give `size`, `mean` and `std`."
            )
        stated = stated | given
        preprocessing = Preprocessing.of(stated | {"size": stated.get("size") or own_size()})
        model = Classifier(net.float(), preprocessing.mean, preprocessing.std)
        if checkpoint and (averaged := load_weights(model.net, checkpoint)):
            name += f" ({averaged})"
        inspect(model.to(device), preprocessing.size)
        model.preprocessing = preprocessing

    architecture = f"{code.digest()}:{code.name}" if code else spec
    if is_folder:  # which may move
        architecture = type(model.net).__name__
    digest = digest_of([architecture, preprocessing.size, weights_digest(model)])
    is_known = is_published or "mean" in given or "std" in given
    return LoadedClassifier(model, name, digest, preprocessing, stated.get("class_names", ()), is_known)
