"""Loading the classifier for some data, and refusing one whose preprocessing would have to be guessed."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch

from dtape_cli.classifiers.loading import LoadedClassifier, load_classifier
from dtape_cli.classifiers.normalisation import require_normalisation
from dtape_cli.cli.options import ModelOptions
from dtape_cli.cli.parsing import parse_preprocessing
from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.devices import to_tensor
from dtape_cli.errors import UserError
from dtape_cli.user_code import short_spec

LARGEST_OWN_SIZE = 96  # larger pictures are rarely at the size that a model was trained on


def _own_size(source: Source, spec: str) -> int:
    size = source.own_size()
    if size is None or size > LARGEST_OWN_SIZE:
        raise UserError(
            f"{short_spec(spec)} does not say what size it takes, and the pictures are not small squares of one size. "
            "Give --size, with --mean and --std if it needs them. For ImageNet models that is usually: "
            "--size 224 --crop 0.875 --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
        )
    return size


def load_for(source: Source, spec: str, options: ModelOptions, models: Path, device: torch.device) -> LoadedClassifier:
    given = parse_preprocessing(options)
    with redirect_stdout(sys.stderr):  # the user's code may print
        return load_classifier(spec, options.weights, given, models, device, lambda: _own_size(source, spec))


def check_normalisation(loaded: LoadedClassifier, dataset: Dataset, shift: Shift) -> None:
    if not loaded.normalisation_is_known:
        with redirect_stdout(sys.stderr):
            require_normalisation(loaded.model, to_tensor(dataset.sample(shift), loaded.model.mean.device))
