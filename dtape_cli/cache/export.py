"""Projections as ordinary files."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from dtape_cli.cache.projector import Projector
from dtape_cli.datasets.base import Dataset, Shift
from dtape_cli.datasets.manifest import Manifest
from dtape_cli.datasets.pixels import Pixels
from dtape_cli.datasets.writing import require_empty_folder, source_digest, write_benchmark
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.digests import digest_of
from dtape_cli.errors import UserError
from dtape_cli.progress import Progress


def export_pictures(
    folder: Path, dataset: Dataset, shifts: Sequence[Shift], sampler: Sampler, projector: Projector, force: bool
) -> None:
    """CORRUPTION/SEVERITY/ROW.png. A file keeps its path and gains .png, so a.jpg and a.png stay apart."""
    require_empty_folder(folder, force)
    files = dataset.source.paths
    with Progress("Writing", len(shifts) * len(dataset.rows)) as progress:
        for shift in shifts:
            place = folder / shift.corruption / str(shift.severity) if shift.corruption else folder
            for row, image in zip(dataset.rows, projector.read(sampler, dataset.pixels(shift)), strict=True):
                path = place / f"{files[row] if files else format(row, '05d')}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb" if force else "xb") as file:
                    Image.fromarray(image).save(file, "PNG")
                progress.advance(1)


def export_benchmark(
    folder: Path, dataset: Dataset, shifts: Sequence[Shift], sampler: Sampler, projector: Projector, force: bool
) -> None:
    source = dataset.source
    if not source.corruptions:
        raise UserError(f"{source.name} is plain data, with no corruptions to lay out. Use --format png.")

    def projections(corruption: str, severity: int) -> Pixels:
        return projector.read(sampler, dataset.pixels(Shift(corruption, severity)))

    labels = None if source.labels is None else source.labels[dataset.rows]
    plan = Manifest(
        corruptions=list(dict.fromkeys(shift.corruption for shift in shifts if shift.corruption)),
        severities=sorted({shift.severity for shift in shifts if shift.severity}),
        count=len(dataset.rows),
        seed=projector.seed,
        source_digest=digest_of(
            [projector.index(sampler).recipe, [source_digest(p, labels) for p in dataset.sets(shifts)]]
        ),
        class_folders=None if source.class_folders is None else list(source.class_folders),
    )
    write_benchmark(folder, plan, projections, dataset.size, labels, None, force)
