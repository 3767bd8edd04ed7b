"""Writing a folder in the CIFAR-10-C layout, so that an interrupted job goes on where it stopped."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from dtape_cli.datasets.manifest import CLEAN, LABELS, Manifest, read_manifest
from dtape_cli.datasets.names import ALL_CORRUPTIONS
from dtape_cli.datasets.pixels import Pixels, Rows
from dtape_cli.errors import UserError
from dtape_cli.files import PARTIAL, atomic_file, remove_partial_files, require_writable
from dtape_cli.limits import require_disk
from dtape_cli.progress import Progress


def source_digest(pixels: Pixels, labels: Rows | None) -> str:
    digest = hashlib.sha256(pixels.data)
    digest.update(b"" if labels is None else labels.astype("<i8").tobytes())
    return digest.hexdigest()


def require_empty_folder(folder: Path, force: bool) -> None:
    require_writable(folder)
    if not force and any(path.suffix != PARTIAL for path in folder.iterdir()):
        raise UserError(f"{folder} is not empty. Choose another folder, or add --force to write over it.")


def write_benchmark(
    folder: Path,
    plan: Manifest,
    images_for: Callable[[str, int], Pixels],
    size: int,
    labels: Rows | None,
    clean: Pixels | None,
    force: bool,
) -> None:
    found = read_manifest(folder) if folder.is_dir() else None
    if found is None or replace(found, complete=False) != plan:
        require_empty_folder(folder, force)
        if found is not None or force:
            # While old arrays remain, the manifest must neither vouch for them nor invite a resume.
            replace(plan, source_digest="").write(folder)
            for name in (LABELS, CLEAN, *(f"{corruption}.npy" for corruption in ALL_CORRUPTIONS)):
                (folder / name).unlink(missing_ok=True)

    shape = (len(plan.severities) * plan.count, size, size, 3)
    left = [name for name in plan.corruptions if not (folder / f"{name}.npy").exists()]
    require_disk(len(left) * int(np.prod(shape)), folder, f"Writing {len(left)} corruptions")
    remove_partial_files(folder)
    plan.write(folder)
    with Progress("Writing", len(left) * shape[0]) as progress:
        for name in left:
            with atomic_file(folder / f"{name}.npy") as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
                for severity in plan.severities:
                    file.write(images_for(name, severity).data)
                    progress.advance(plan.count, name)
    if labels is not None:
        with atomic_file(folder / LABELS) as file:
            np.save(file, np.tile(labels, len(plan.severities)))
    if clean is not None:
        with atomic_file(folder / CLEAN) as file:
            np.savez(file, images=clean) if labels is None else np.savez(file, images=clean, labels=labels)
    replace(plan, complete=True).write(folder)
