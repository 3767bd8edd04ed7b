"""What an adapter is made of, with the defaults that the command and the API share."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from dtape_cli.cache.projections import Projections
from dtape_cli.classifiers.classifier import Classifier, unwrap
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.inspection import inspect
from dtape_cli.classifiers.preprocessing import Preprocessing, Stated, stated_by
from dtape_cli.classifiers.weights import weights_digest
from dtape_cli.datasets.names import CIFAR_SIZE, LARGEST_SMALL
from dtape_cli.devices import has_fast_bf16
from dtape_cli.diffusion.settings import DDPM, Sampler
from dtape_cli.digests import digest_of
from dtape_cli.errors import require_choice
from dtape_cli.methods.base import Method
from dtape_cli.methods.clean import CleanImages
from dtape_cli.methods.registry import MethodChoice
from dtape_cli.progress import log


def own_classifier(model: nn.Module, given: Stated, device: torch.device) -> tuple[Classifier, bool]:
    """A checked copy of a program's model, and whether its size is known and not just assumed."""
    net = frozen_copy(unwrap(model)).float()
    if isinstance(net, Classifier) and net.preprocessing and not given.keys() & {"mean", "std"}:
        stated = net.preprocessing.in_full()
        net = net.net
    else:
        stated = stated_by(net)
    stated |= given
    preprocessing = Preprocessing.of({"size": CIFAR_SIZE} | stated)
    classifier = Classifier(net, preprocessing.mean, preprocessing.std).to(device)
    inspect(classifier, preprocessing.size)
    classifier.preprocessing = preprocessing
    return classifier, "size" in stated


def default_method(size: int, projections: Projections) -> str:
    is_ddpm = projections.projector.diffusion == DDPM  # whose size is known without downloading it
    if (CIFAR_SIZE if is_ddpm else projections.size) in (None, size):
        return "dtape-plus"
    log.info(
        f"The classifier takes {size} pixels and the diffusion model another size, so the default method is "
        "plus-direct, without projection. `diffusion=photo` takes any size."
    )
    return "plus-direct"


@dataclass
class Recipe:
    classifier: Classifier
    method: MethodChoice
    samplers: Sequence[Sampler]
    projections: Projections
    batch_size: int | None = None  # None: that of the first batch
    seed: int = 0
    classifier_precision: str = "auto"
    clean: CleanImages | None = None

    def __post_init__(self) -> None:
        require_choice("classifier precision", self.classifier_precision, ("auto", "fp32", "bf16"))

    @cached_property
    def source(self) -> Classifier:
        """The same weights, in this method's precision."""
        source = copy.copy(self.classifier)
        kind = self.method.kind
        is_costly = kind.prefers_bf16 or (kind.adapts and source.size > LARGEST_SMALL and not self.method.code_digest)
        pays = is_costly and has_fast_bf16(source.mean.device) and source.takes_bf16
        source.use_bf16 = self.classifier_precision == "bf16" or (self.classifier_precision == "auto" and pays)
        return source

    def build_method(self) -> Method:
        reference = self.projections.projector.reference if self.method.takes("reference") else None
        return self.method.build(self.source, reference, self.clean)

    def _reference_digest(self) -> str | None:
        model = self.projections.projector.small_model if self.method.takes("reference") else None
        return model.digest if model else None

    def describe_method(self) -> dict[str, Any]:
        description = self.method.describe(self.classifier) | {"precision": "bf16" if self.source.use_bf16 else "fp32"}
        reference = self._reference_digest()
        if self.clean:
            description |= {"clean": self.clean.digest, "label": f"{description['label']}, with source images"}
        return description | ({"reference": reference} if reference else {})

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a state belongs to. It is the same whether the command or a program loaded the parts."""
        classifier, method = self.classifier, self.method
        layers = [type(layer).__name__ for layer in classifier.net.modules()]
        channels = [values.flatten().expand(3).tolist() for values in (classifier.mean, classifier.std)]
        uses_denoiser = any(sampler.passes for sampler in self.samplers)
        return {
            "classifier": digest_of([layers, weights_digest(classifier.net)]),
            "size, normalisation or class subset": [classifier.size, channels, classifier.outputs],
            "method": method.name if method.code_digest is None else method.kind.__name__,
            "version of the method": method.kind.version,
            "set of options": method.describe(classifier)["options"],
            "sampler": [sampler.describe() for sampler in self.samplers],
            "diffusion model": self.projections.identity.digest if uses_denoiser else self._reference_digest(),
            "set of clean images": self.clean and self.clean.digest,
        }
