"""Adaptation methods, one a file. They see tensors only. These names are what a method of your own needs."""

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.copying import frozen_copy
from dtape_cli.classifiers.statistics import normalisation_parameters, use_batch_statistics
from dtape_cli.diffusion.settings import Fast
from dtape_cli.methods.augmentation import augment
from dtape_cli.methods.base import Method
from dtape_cli.methods.losses import cross_entropy, entropy, symmetric_cross_entropy
from dtape_cli.methods.updates import adam, follow, take_step

__all__ = [
    "Classifier", "Fast", "Method", "adam", "augment", "cross_entropy", "entropy", "follow", "frozen_copy",
    "normalisation_parameters", "symmetric_cross_entropy", "take_step", "use_batch_statistics",
]  # fmt: skip
