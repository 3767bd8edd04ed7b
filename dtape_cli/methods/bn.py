"""Batch statistics in place of the stored ones, and nothing else (Schneider et al., 2020)."""

from dtape_cli.classifiers.classifier import Classifier
from dtape_cli.classifiers.statistics import batch_norms, use_batch_statistics
from dtape_cli.methods.source import Frozen
from dtape_cli.progress import log


class Bn(Frozen):
    state = ()
    adapts = True

    def __init__(self, model: Classifier) -> None:
        super().__init__(model)
        use_batch_statistics(model)
        if not batch_norms(model):
            log.warning("The classifier has no BatchNorm layers, so batch statistics change nothing.")
