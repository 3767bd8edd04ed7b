"""The proxy A-distance (Ben-David et al., 2006) between clean, corrupted and projected images."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dtape_cli.cache.planning import Plan
from dtape_cli.cache.projections import Projections
from dtape_cli.classifiers.loading import LoadedClassifier
from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.pixels import Pixels, Rows
from dtape_cli.devices import describe_device, to_tensor
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.digests import digest_of
from dtape_cli.errors import UserError
from dtape_cli.experiment.gallery import collect_gallery, write_gallery
from dtape_cli.experiment.provenance import data_digest, describe_projection, precisions_used
from dtape_cli.experiment.records import Record, find_record, write_record
from dtape_cli.files import require_writable
from dtape_cli.progress import Progress, log

Vectors = NDArray[np.float32]

REGULARISATION = {"features": 1.0, "pixels": 100.0}
FEWEST_IMAGES, MOST_IMAGES = 4, 10_000  # a side; more would only take memory
MOST_PIXELS_A_SIDE = 32
BATCH = 100


def a_distance(one: Vectors, other: Vectors, regularisation: float = 1.0, seed: int = 0) -> float:
    """max(0, 2(1 - 2ε)), where ε is a linear classifier's held-out error. A row and its twin stay on one side."""
    train, test = np.array_split(np.random.default_rng(seed).permutation(len(one)), 2)
    judge = make_pipeline(StandardScaler(copy=False), LogisticRegression(alpha=regularisation, max_iter=300))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        judge.fit(np.concatenate([one[train], other[train]]), np.repeat([0, 1], len(train)))
    error = 1 - float(judge.score(np.concatenate([one[test], other[test]]), np.repeat([0, 1], len(test))))
    return max(0.0, 2 * (1 - 2 * error))


def pixel_vectors(pixels: Pixels) -> Vectors:
    """Of large images, a grid of pixels. Shrinking them would average their noise away."""
    step = -(-pixels.shape[1] // MOST_PIXELS_A_SIDE)
    return pixels[:, ::step, ::step].reshape(len(pixels), -1).astype(np.float32)


def feature_vectors(classifier: LoadedClassifier) -> Callable[[Pixels], Vectors]:
    model = classifier.model

    def embed(pixels: Pixels) -> Vectors:
        batches = (to_tensor(pixels[at : at + BATCH], model.mean.device) for at in range(0, len(pixels), BATCH))
        return torch.cat([model.features_and_logits(batch)[0] for batch in batches]).cpu().numpy()

    return embed


def cached_part(
    dataset: Dataset, shifts: Sequence[Shift], sampler: Sampler, projections: Projections
) -> tuple[list[Shift], Rows]:
    """For each corruption, the first of `shifts` that the cache holds; and the rows that it holds of all those."""
    store = projections.store(sampler)
    held: dict[Shift, NDArray[np.bool_]] = {}
    for shift in shifts if len(store.index) else ():
        if dataset.source.has(shift) and all(shift.corruption != other.corruption for other in held):
            mask = store.holds(dataset.keys(shift))
            if mask.sum() >= FEWEST_IMAGES:
                held[shift] = mask
    if not held:
        raise UserError(
            f"The cache has no {sampler.label} projections of {dataset.source.name}. Run `dtape project` first, "
            "or name a `corruption` or another `sampler`."
        )
    shared = np.logical_and.reduce(list(held.values()))
    if not shared.all():
        log.info(f"Using the {shared.sum():,} images of each corruption that the cache holds.")
    return list(held), dataset.rows[shared]


def _spread(count: int, over: int) -> Rows:
    return np.linspace(0, over - 1, count).round().astype(np.int64)


@dataclass
class Measurement:
    dataset: Dataset
    shifts: Sequence[Shift]
    clean_source: Source
    sampler: Sampler
    projections: Projections
    classifier: LoadedClassifier | None  # None measures on pixels
    seed: int
    keeps_gallery: bool
    confirm_long_job: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        if self.clean_source.corruptions:
            raise UserError(f"{self.clean_source.name} is a corrupted benchmark. Give `clean` plain, clean images.")
        rows = self.dataset.rows
        self.dataset = self.dataset.with_rows(rows[_spread(min(len(rows), MOST_IMAGES), len(rows))])
        self.dataset.passes_over_unreadable = False  # each picture needs its twin
        self.clean = replace(self.dataset, source=self.clean_source, limit=len(self.dataset), shuffle=None)
        if self.clean_source.count == self.dataset.source.count:
            self.clean = self.clean.with_rows(self.dataset.rows)
        else:
            log.info("The clean set has another number of images, so they are taken for other pictures.")
        if len(self.clean) < FEWEST_IMAGES:
            raise UserError(
                f"A-distance needs at least {FEWEST_IMAGES} images a side, and has {len(self.clean)}. Give more."
            )
        self.dataset = self.dataset.with_rows(self.dataset.rows[_spread(len(self.clean), len(self.dataset))])

    @property
    def _space(self) -> str:
        return "features" if self.classifier else "pixels"

    @property
    def _plan(self) -> Plan:
        is_stored = self.projections.is_stored(self.sampler) or not self.projections.may_project
        return Plan(self.projections, self.dataset, self.shifts, [self.sampler] if is_stored else [])

    def description(self) -> Record:
        digests = [data_digest(self.dataset, self.shifts, None), self.clean.keys(Shift()).tobytes().hex()]
        precision = precisions_used(self.dataset, self.shifts, [self.sampler], self.projections)
        return {
            "kind": "adistance",
            "seed": self.seed,
            "stream": {
                "data": self.dataset.source.name,
                "digest": digest_of(digests),
                "setting": self._space,
                "shifts": [list(shift) for shift in self.shifts],
                "count": len(self.clean),
            },
            "classifier": self.classifier and self.classifier.describe(),
            "method": {"name": "adistance"},
            "projection": describe_projection([self.sampler], self.projections, precision),
        }

    def stored_record(self, runs: Path) -> Record | None:
        with self.dataset, self.clean:
            return None if any(self._plan.missing().values()) else find_record(runs, self.description())

    def _distances(self, progress: Progress) -> Iterator[Record]:
        embed = feature_vectors(self.classifier) if self.classifier else pixel_vectors
        # Made beforehand: small results kept among the passes' large tensors would fragment the heap.
        width = embed(np.zeros((2, self.clean.size, self.clean.size, 3), np.uint8)).shape[1]
        clean = np.empty((len(self.clean), width), np.float32)
        for positions, pixels in zip(self.clean.chunks(), self.clean.stream(Shift()), strict=True):
            clean[positions] = embed(pixels)
        sides = {"corrupted": np.empty_like(clean), "projected": np.empty_like(clean)}
        for shift in self.shifts:
            for positions, pixels in zip(self.dataset.chunks(), self.dataset.stream(shift), strict=True):
                sides["corrupted"][positions] = embed(pixels)
                sides["projected"][positions] = embed(self.projections.of(self.sampler, pixels))
                progress.advance(len(pixels))
            strength = REGULARISATION[self._space]
            yield shift._asdict() | {
                side: a_distance(clean, found, strength, self.seed) for side, found in sides.items()
            }

    def execute(self, runs: Path) -> Record:
        require_writable(runs)
        with self.dataset, self.clean:
            self._plan.announce(self.confirm_long_job)
            with self.projections, Progress("Measuring", len(self.shifts) * len(self.clean)) as progress:
                rows = list(self._distances(progress))
            record = self.description() | {"result": {"on": self._space, "rows": rows}}
        if self.keeps_gallery:
            gallery = collect_gallery(self.dataset, self.shifts, self.sampler, self.projections, self.clean_source)
            record["gallery"] = write_gallery(runs, record, gallery)
        device = self.classifier.model.mean.device if self.classifier else torch.device("cpu")
        return record | {"path": str(write_record(runs, record, describe_device(device)))}
