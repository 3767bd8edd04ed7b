"""Benchmarks: folders in the CIFAR-10-C layout, and the embedded sample."""

from pathlib import Path

import numpy as np

from dtape_cli import assets
from dtape_cli.datasets.arrays import CIFAR10_FOLDER, ArraySource, as_labels, map_array, open_npy
from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.manifest import CLEAN, LABELS, read_manifest
from dtape_cli.datasets.names import ALL_CORRUPTIONS, CIFAR10_CLASSES, CIFAR_SIZE, CORRUPTIONS, SEVERITIES
from dtape_cli.datasets.pixels import WHOLE, Framing, Keys, Pixels, Rows, fit_rows
from dtape_cli.errors import UserError

OFFICIAL_COUNT = 10_000
OFFICIAL_CLASS_COUNTS = {"CIFAR-10-C": 10, "CIFAR-100-C": 100}
FIRST_CIFAR10_TEST_LABELS = [3, 8, 8, 0, 6, 6, 1, 6, 3, 1]


def is_benchmark(folder: Path) -> bool:
    return any((folder / f"{name}.npy").exists() for name in ALL_CORRUPTIONS) or read_manifest(folder) is not None


class BenchmarkSource(Source):
    def __init__(self, folder: Path) -> None:
        self.name, self._folder = str(folder), folder
        self._arrays: dict[str | None, ArraySource] = {}
        manifest = read_manifest(folder)
        if manifest is not None:
            if not manifest.complete:
                raise UserError(f"`dtape corrupt` has not finished writing {folder}. Run it again.")
            self.corruptions, self.severities, self.count = manifest.corruptions, manifest.severities, manifest.count
            self.class_folders, self.clean = manifest.class_folders, folder / CLEAN
            self.labels = self._read_labels() if (folder / LABELS).exists() else None
            classes = 0 if self.labels is None else self.labels.max() + 1
            if self.class_folders is not None and len(self.class_folders) < classes:
                raise UserError(f"The manifest of {folder} names fewer classes than its labels have. Write it again.")
            self.is_like_cifar = not self.class_folders and classes in OFFICIAL_CLASS_COUNTS.values()
            return

        self.corruptions, self.severities = ALL_CORRUPTIONS, SEVERITIES
        self.count, left_over = divmod(map_array(folder / LABELS).size, len(SEVERITIES))
        if left_over or not self.count:
            raise UserError(f"{folder / LABELS} does not divide into five severities. Download or write it again.")
        self.labels = self._read_labels()
        self.class_count = OFFICIAL_CLASS_COUNTS.get(folder.name)
        self.is_like_cifar = (self.class_count or self.labels.max() + 1) in OFFICIAL_CLASS_COUNTS.values()
        if self.labels[:10].tolist() == FIRST_CIFAR10_TEST_LABELS:
            self.is_public = self.is_official_cifar10c = self.count == OFFICIAL_COUNT
            self.clean = folder.parent / CIFAR10_FOLDER

    def _read_labels(self) -> Rows:
        path = self._folder / LABELS
        by_severity = as_labels(map_array(path), self.count * len(self.severities), path).reshape(-1, self.count)
        if (by_severity != by_severity[0]).any():
            raise UserError(
                f"{path} does not repeat the same labels for each of {len(self.severities)} severities, as the "
                "CIFAR-10-C layout does. For one set of images, give `data` an .npz file."
            )
        return np.array(by_severity[0])

    def has(self, shift: Shift) -> bool:
        return (self._folder / f"{shift.corruption}.npy").exists()

    def _array(self, corruption: str | None) -> ArraySource:
        path = self._folder / f"{corruption}.npy"
        if corruption not in self._arrays:
            if not path.exists():
                raise UserError(f"{path} is missing. Restore it, or name those that you have with `corruption`.")
            array = open_npy(path)
            if array.count != self.count * len(self.severities):
                raise UserError(
                    f"{path} has shape {map_array(path).shape}, but the folder has {len(self.severities)} severities "
                    f"of {self.count} images. Download or write it again."
                )
            self._arrays[corruption] = array
        return self._arrays[corruption]

    def _rows_in_array(self, shift: Shift, rows: Rows) -> Rows:
        return rows + self.count * self.severities.index(shift.severity)

    def require(self, shift: Shift) -> None:
        self._array(shift.corruption)

    def own_size(self) -> int | None:
        held = [name for name in self.corruptions if self.has(Shift(name))] or self.corruptions
        return self._array(held[0]).own_size()

    def stamps(self, shift: Shift, rows: Rows) -> Keys | None:
        return self._array(shift.corruption).stamps(shift, self._rows_in_array(shift, rows))

    def read(self, shift: Shift, rows: Rows, size: int, framing: Framing = WHOLE) -> Pixels:
        return self._array(shift.corruption).read(shift, self._rows_in_array(shift, rows), size, framing)


class EmbeddedSource(Source):
    """Images drawn from the DDPM, and corrupted as they are read."""

    name = assets.SAMPLE_NAME
    corruptions, severities = ALL_CORRUPTIONS, SEVERITIES
    class_count, clean = len(CIFAR10_CLASSES), assets.SAMPLE
    is_like_cifar = is_public = True

    def __init__(self) -> None:
        with np.load(assets.SAMPLE) as archive:
            self._images: dict[Shift, Pixels] = {Shift(): archive["images"]}
            self.labels = archive["labels"].astype(np.int64)
        self.count = len(self._images[Shift()])

    def own_size(self) -> int:
        return CIFAR_SIZE

    def read(self, shift: Shift, rows: Rows, size: int, framing: Framing = WHOLE) -> Pixels:
        from dtape_cli.datasets.corruptions import CHUNK, corrupt  # SciPy and OpenCV are slow to import

        if shift.corruption and shift.severity and len(self._images.get(shift, ())) <= rows.max():
            needed = CHUNK * (rows.max() // CHUNK + 1)
            self._images[shift] = corrupt(self._images[Shift()][:needed], shift.corruption, shift.severity)
        return fit_rows(self._images[shift], rows, size, framing, self.name)


def default_corruptions(source: Source) -> list[str]:
    """The standard ones; validation corruptions only where the data has no others."""
    return [name for name in CORRUPTIONS if name in source.corruptions] or list(source.corruptions)
