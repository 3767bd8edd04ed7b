"""adapt's --clean: source images for the methods that use some."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.classes import resolve_classes
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.opening import open_source
from dtape_cli.devices import to_tensor
from dtape_cli.errors import UserError
from dtape_cli.experiment.provenance import data_digest
from dtape_cli.files import require_outside
from dtape_cli.methods.clean import CleanImages

if TYPE_CHECKING:
    from dtape_cli.cli.job import Job

MOST_IMAGES = 50_000


def _refuse_the_streams_own(job: "Job", clean: Dataset) -> None:
    """A method that had met the stream's pictures, and perhaps their labels, would score too well."""
    own: Source | None = job.source
    if job.source.corruptions:
        twins = job.source.clean
        own = open_source(twins, with_labels=False) if twins and twins.exists() else None
    if own is None:
        return
    originals = Dataset(own, clean.size, framing=job.classified_dataset.framing, passes_over_unreadable=True)
    rows = job.classified_dataset.rows[job.classified_dataset.sample_positions]
    keys = originals.keys(Shift(), rows[rows < own.count])
    if np.isin(keys, clean.keys(Shift())).sum() > len(keys) / 10:
        raise UserError(
            f"{clean.source.name} holds the pictures that are scored, so the result would be too good. Give --clean "
            "other images, such as the classifier's training set."
        )


def load_clean(job: "Job", path: Path, batch_size: int) -> CleanImages:
    require_outside(job.workspace.keys, [path], "Give --workdir a folder outside your data.")
    source = open_source(path, not job.data.no_labels, job.data.bit_depth)
    if source.corruptions:
        raise UserError(f"{source.name} is a benchmark of corrupted images. Give --clean uncorrupted ones.")
    framing = job.classifier.preprocessing.framing
    dataset = Dataset(source, job.classifier.size, MOST_IMAGES, framing=framing, memory=job.workspace.keys)
    labels = resolve_classes(source, *job.naming, with_labels=True, is_part=bool(job.classes.subset)).labels
    if labels is not None and job.classes.subset:
        dataset = dataset.with_rows(np.flatnonzero(np.isin(labels, job.classes.subset))[:MOST_IMAGES])
        labels = np.searchsorted(job.classes.subset, labels)
    labels = None if labels is None else labels[dataset.rows]
    with dataset:
        digest = data_digest(dataset, [Shift()], labels)
        _refuse_the_streams_own(job, dataset)

    def read(rows: Tensor) -> Tensor:
        return to_tensor(dataset.read(Shift(), rows.numpy()), job.device)

    classes = None if labels is None else torch.from_numpy(labels).long()
    return CleanImages(read, len(dataset), classes, digest, batch_size)
