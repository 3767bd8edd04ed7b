"""The proxy A-distance (Ben-David et al., 2006) between clean, corrupted and projected images."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dtape_cli.cache.keys import image_keys
from dtape_cli.cache.projector import Projector
from dtape_cli.classifiers.loading import LoadedClassifier
from dtape_cli.datasets.base import Dataset, Shift, Source
from dtape_cli.datasets.pixels import Pixels, Rows
from dtape_cli.devices import describe_device, to_tensor
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.digests import digest_of
from dtape_cli.errors import UserError
from dtape_cli.experiment.gallery import collect_gallery, write_gallery
from dtape_cli.experiment.provenance import describe_inputs
from dtape_cli.experiment.records import Record, write_record
from dtape_cli.files import require_writable
from dtape_cli.progress import Progress, log

Vectors = NDArray[np.float32]

INVERSE_REGULARISATION = {"features": 1.0, "pixels": 0.01}
FEWEST_IMAGES = 4
BATCH = 100


def a_distance(one: Vectors, other: Vectors, inverse_regularisation: float = 1.0, seed: int = 0) -> float:
    """max(0, 2(1 - 2ε)), where ε is a linear classifier's held-out error. A row and its twin stay on one side."""
    train, test = np.array_split(np.random.default_rng(seed).permutation(len(one)), 2)
    judge = make_pipeline(StandardScaler(), LogisticRegression(C=inverse_regularisation, max_iter=300))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        judge.fit(np.concatenate([one[train], other[train]]), np.repeat([0, 1], len(train)))
    error = 1 - float(judge.score(np.concatenate([one[test], other[test]]), np.repeat([0, 1], len(test))))
    return max(0.0, 2 * (1 - 2 * error))


def pixel_vectors(pixels: Pixels) -> Vectors:
    return pixels.reshape(len(pixels), -1).astype(np.float32)


def feature_vectors(classifier: LoadedClassifier) -> Callable[[Pixels], Vectors]:
    model = classifier.model

    def embed(pixels: Pixels) -> Vectors:
        batches = (to_tensor(pixels[at : at + BATCH], model.mean.device) for at in range(0, len(pixels), BATCH))
        return torch.cat([model.features_and_logits(batch)[0] for batch in batches]).cpu().numpy()

    return embed


def cached_part(
    dataset: Dataset, shifts: Sequence[Shift], sampler: Sampler, projector: Projector
) -> tuple[list[Shift], Rows]:
    """For each corruption, the first of `shifts` that the cache holds; and the rows that it holds of all those."""
    held: dict[Shift, NDArray[np.bool_]] = {}
    for shift in shifts:
        if dataset.source.has(shift) and all(shift.corruption != other.corruption for other in held):
            mask = projector.index(sampler).holds(image_keys(dataset.pixels(shift)))
            if mask.sum() >= FEWEST_IMAGES:
                held[shift] = mask
    if not held:
        raise UserError(
            f"The cache has no {sampler.label} projections of {dataset.source.name}. Run `dtape project` first, "
            "or name a --corruption or another --sampler."
        )
    shared = np.logical_and.reduce(list(held.values()))
    if not shared.all():
        log.info(f"Using the {shared.sum():,} images of each corruption that the cache holds.")
    return list(held), dataset.rows[shared]


@dataclass
class Measurement:
    dataset: Dataset
    shifts: Sequence[Shift]
    clean: Source
    sampler: Sampler
    projector: Projector
    classifier: LoadedClassifier | None  # None measures on pixels
    seed: int
    keeps_gallery: bool

    def _clean_pixels(self) -> Pixels:
        """The same pictures where the counts say that they are; otherwise as many others."""
        if self.clean.corruptions:
            raise UserError(f"{self.clean.name} is a corrupted benchmark. Give --clean plain, clean images.")
        if self.clean.count == self.dataset.source.count:
            return self.clean.read(Shift(), self.dataset.rows, self.dataset.size, self.dataset.framing)
        log.info("The clean set has another number of images, so they are taken for other pictures.")
        others = Dataset(self.clean, self.dataset.size, len(self.dataset.rows), framing=self.dataset.framing)
        return others.pixels(Shift())

    @cached_property
    def recipe(self) -> Record:
        clean = self._clean_pixels()
        if len(clean) < FEWEST_IMAGES:
            raise UserError(
                f"A-distance needs at least {FEWEST_IMAGES} images a side, and has {len(clean)}. Give more."
            )
        self.projector.ensure([self.sampler], lambda: self.dataset.sets(self.shifts))
        digest, projection = describe_inputs(self.dataset.sets(self.shifts), None, [self.sampler], self.projector)
        return {
            "kind": "adistance",
            "seed": self.seed,
            "stream": {
                "data": self.dataset.source.name,
                "digest": digest_of([digest, image_keys(clean).tobytes().hex()]),
                "setting": "features" if self.classifier else "pixels",
                "shifts": [list(shift) for shift in self.shifts],
                "count": len(clean),
            },
            "classifier": self.classifier and self.classifier.describe(),
            "method": {"name": "adistance"},
            "projection": projection,
        }

    def execute(self, runs: Path) -> Record:
        require_writable(runs)
        record = self.recipe
        on = record["stream"]["setting"]
        embed = feature_vectors(self.classifier) if self.classifier else pixel_vectors
        clean = embed(self._clean_pixels())
        rows = []
        with Progress("Measuring", len(self.shifts) * len(clean)) as progress:
            for shift in self.shifts:
                pixels = self.dataset.pixels(shift)
                pixels = pixels[np.linspace(0, len(pixels) - 1, len(clean)).round().astype(int)]
                sides = {"corrupted": pixels, "projected": self.projector.read(self.sampler, pixels)}
                found = {
                    k: a_distance(clean, embed(v), INVERSE_REGULARISATION[on], self.seed) for k, v in sides.items()
                }
                rows.append(shift._asdict() | found)
                progress.advance(len(clean))
        record = record | {"result": {"on": on, "rows": rows}}
        if self.keeps_gallery:
            gallery = collect_gallery(self.dataset, self.shifts, self.sampler, self.projector, self.clean)
            record["gallery"] = write_gallery(runs, record, gallery)
        device = self.classifier.model.mean.device if self.classifier else torch.device("cpu")
        return record | {"path": str(write_record(runs, record, describe_device(device)))}
