"""A few clean, corrupted and projected images, kept beside the records so that a report needs no data."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dtape_cli.cache.projections import Projections
from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.classes import Classes
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.opening import open_source
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.digests import digest_of
from dtape_cli.experiment.records import Record, record_name
from dtape_cli.experiment.verdict import Comparison
from dtape_cli.files import write_atomically
from dtape_cli.progress import log

FOLDER = "galleries"
FEWEST_COLUMNS = 8
Gallery = dict[str, NDArray[np.generic]]  # `captions`, and a row of images under each of the other keys


def collect_gallery(
    dataset: Dataset, shifts: Sequence[Shift], sampler: Sampler, projections: Projections, clean: Source | None = None
) -> Gallery:
    """A column for each corruption, at its highest severity."""
    hardest = list({shift.corruption: shift for shift in sorted(shifts, key=lambda s: s.severity or 0)}.values())
    each = -(-FEWEST_COLUMNS // len(hardest))
    places = [np.unique((turn * each + np.arange(each)) % len(dataset.rows)) for turn in range(len(hardest))]
    corrupted = np.concatenate([dataset.read(shift, some) for shift, some in zip(hardest, places, strict=True)])
    captions = [shift.corruption or "" for shift, some in zip(hardest, places, strict=True) for _ in some]
    gallery: Gallery = {"captions": np.array(captions)}
    if clean is None and dataset.source.clean is not None and dataset.source.clean.exists():
        clean = open_source(dataset.source.clean)
    if clean is not None and clean.count == dataset.source.count:
        gallery["clean"] = clean.read(Shift(), dataset.rows[np.concatenate(places)], dataset.size, dataset.framing)
    gallery["corrupted" if hardest[0].corruption else "original"] = corrupted
    return gallery | {"projected": projections.of(sampler, corrupted)}


def collect_examples(
    dataset: Dataset, comparison: Comparison, classes: Classes, samplers: Sequence[Sampler], projections: Projections
) -> dict[str, Gallery]:
    """Pictures whose prediction changed, by what that did."""
    kinds = {"Fixed": comparison.is_fixed, "Broken": comparison.is_broken}
    kinds["Changed, not labelled"] = comparison.is_changed & ~comparison.is_labelled
    galleries = {}
    for kind, mask in kinds.items():
        positions = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(mask))[:FEWEST_COLUMNS])
        if len(positions):
            pairs = zip(comparison.frozen[positions], comparison.adapted[positions], strict=True)
            captions = np.array(
                [f"{classes.short_name(before)} → {classes.short_name(after)}" for before, after in pairs]
            )
            pixels = dataset.read(Shift(), positions)
            restored = {"restored": projections.of(samplers[0], pixels)} if samplers else {}
            galleries[kind] = {"captions": captions, "original": pixels, **restored}
    return galleries


def write_gallery(runs: Path, record: Record, gallery: Gallery, kind: str | None = None) -> str:
    identity = [record_name(record), kind] if kind else [record["stream"]["digest"], record["projection"]]
    name, content = f"{digest_of(identity)[:16]}.npz", io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **gallery)
    write_atomically(runs / FOLDER / name, content.getvalue())
    return name


def gallery_paths(runs: Path) -> list[Path]:
    return sorted((runs / FOLDER).glob(f"{'[0-9a-f]' * 16}.npz"))


def read_gallery(runs: Path, name: str) -> Gallery | None:
    path = runs / FOLDER / Path(name).name
    try:
        with np.load(path) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        log.warning(f"Left out the gallery {path}, which is missing or damaged.")
        return None
