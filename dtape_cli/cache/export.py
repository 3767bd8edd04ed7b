"""Projections as ordinary files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from dtape_cli.cache.projections import Projections
from dtape_cli.datasets.base import Shift
from dtape_cli.datasets.dataset import Dataset
from dtape_cli.datasets.manifest import Manifest
from dtape_cli.datasets.pixels import Pixels
from dtape_cli.datasets.writing import source_digest, write_benchmark
from dtape_cli.diffusion.settings import Sampler
from dtape_cli.digests import digest_of
from dtape_cli.errors import UserError
from dtape_cli.files import require_empty_folder
from dtape_cli.progress import Progress


def export_pictures(
    folder: Path, dataset: Dataset, shifts: Sequence[Shift], sampler: Sampler, projections: Projections, force: bool
) -> None:
    """CORRUPTION/SEVERITY/ROW.png. A file keeps its path and gains .png, so a.jpg and a.png stay apart."""
    require_empty_folder(folder, force)
    with Progress("Writing", len(shifts) * len(dataset)) as progress:
        for shift in shifts:
            files = dataset.source.paths(shift)
            place = folder / shift.corruption / str(shift.severity) if shift.corruption else folder
            for positions, pixels in zip(dataset.chunks(), dataset.stream(shift), strict=True):
                is_readable = dataset.is_readable(shift, positions)
                images = projections.of(sampler, pixels[is_readable])
                for row, image in zip(dataset.rows[positions[is_readable]], images, strict=True):
                    path = place / f"{files[row] if files else format(row, '05d')}.png"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb" if force else "xb") as file:
                        Image.fromarray(image).save(file, "PNG")
                progress.advance(len(positions))


def export_benchmark(
    folder: Path, dataset: Dataset, shifts: Sequence[Shift], sampler: Sampler, projections: Projections, force: bool
) -> None:
    source = dataset.source
    if not source.corruptions:
        raise UserError(f"{source.name} is plain data, with no corruptions to lay out. Use `format=png`.")

    def images_for(corruption: str, severity: int) -> Iterator[Pixels]:
        return (projections.of(sampler, pixels) for pixels in dataset.stream(Shift(corruption, severity)))

    labels = None if source.labels is None else source.labels[dataset.rows]
    digests = [source_digest(dataset.stream(shift), labels) for shift in shifts]
    plan = Manifest(
        corruptions=list(dict.fromkeys(shift.corruption for shift in shifts if shift.corruption)),
        severities=sorted({shift.severity for shift in shifts if shift.severity}),
        count=len(dataset),
        seed=projections.projector.seed,
        source_digest=digest_of([projections.store(sampler).index.recipe, digests]),
        class_folders=None if source.class_folders is None else list(source.class_folders),
    )
    write_benchmark(folder, plan, images_for, dataset.size, labels, None, force)
