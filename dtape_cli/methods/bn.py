"""Batch statistics in place of the stored ones, and nothing else (Schneider et al., 2020)."""

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import use_batch_statistics
from dtape_cli.methods.source import Source


class Bn(Source):
    adapts = True

    def __init__(self, model: Classifier) -> None:
        super().__init__(model)
        use_batch_statistics(model)
