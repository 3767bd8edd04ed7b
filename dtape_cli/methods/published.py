"""The benchmarks for which baselines publish their settings, and which of them a classifier is most like."""

from enum import Enum, auto
from typing import Any

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.datasets.names import LARGEST_SMALL


class Benchmark(Enum):
    CIFAR10_C = auto()
    CIFAR100_C = auto()
    IMAGENET_C = auto()


Published = dict[Benchmark, dict[str, Any]]  # options that differ from CIFAR-10-C's

SLOW_SGD = {"optimiser": "sgd", "lr": 2.5e-4}  # TENT's for ImageNet-C, which its successors keep
FAST_SGD = {"optimiser": "sgd", "lr": 0.01}  # CoTTA's


def benchmark_for(model: Classifier) -> Benchmark:
    if model.size > LARGEST_SMALL:
        return Benchmark.IMAGENET_C
    return Benchmark.CIFAR100_C if model.classes >= 100 else Benchmark.CIFAR10_C


def is_transformer(model: Classifier) -> bool:
    return any("Attention" in type(layer).__name__ for layer in model.modules())
