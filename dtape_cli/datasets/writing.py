"""Writing a folder in the CIFAR-10-C layout, so that an interrupted job goes on where it stopped."""

import hashlib
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from dtape_cli.datasets.manifest import CLEAN, LABELS, Manifest, read_manifest
from dtape_cli.datasets.names import ALL_CORRUPTIONS
from dtape_cli.datasets.pixels import Pixels, Rows
from dtape_cli.errors import UserError
from dtape_cli.files import atomic_file, remove_partial_files, require_empty_folder
from dtape_cli.limits import require_disk
from dtape_cli.progress import Progress, log


def source_digest(chunks: Iterable[Pixels], labels: Rows | None) -> str:
    digest = hashlib.sha256()
    for pixels in chunks:
        digest.update(pixels.data)
    digest.update(b"" if labels is None else labels.astype("<i8").tobytes())
    return digest.hexdigest()


def _make_room(folder: Path, plan: Manifest, files: list[str], force: bool) -> Manifest:
    """Remove what is about to be written anew, and nothing else. Returns the manifest that the folder will have."""
    found = read_manifest(folder) if folder.is_dir() else None
    if found and replace(found, complete=False, corruptions=plan.corruptions) == plan:  # the same images
        begun = [name for name in found.corruptions if found.complete or (folder / f"{name}.npy").exists()]
        plan = replace(plan, corruptions=list(dict.fromkeys([*begun, *plan.corruptions])))
        vouched = [LABELS, CLEAN, *(f"{name}.npy" for name in found.corruptions)]
        in_the_way = [name for name in files if name not in vouched and (folder / name).exists()]
        if in_the_way:
            require_empty_folder(folder, force)
    else:
        require_empty_folder(folder, force)
        in_the_way = [name for name in files if (folder / name).exists()]
        if kept := [name for name in (LABELS, CLEAN) if name not in files and (folder / name).exists()]:
            raise UserError(f"{folder / kept[0]} belongs to other images. Remove it, or choose another folder.")
        others = [
            name for name in ALL_CORRUPTIONS if name not in plan.corruptions and (folder / f"{name}.npy").exists()
        ]
        if others:
            log.warning(f"{', '.join(others)} in {folder} were made otherwise. They stay, but are no part of this set.")
        if in_the_way:  # while old arrays remain, the manifest must neither vouch for them nor invite a resume
            replace(plan, source_digest="").write(folder)
    for name in in_the_way:
        (folder / name).unlink()
    return plan


def _write_header(file: IO[bytes], shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})


def _write_clean(path: Path, chunks: Iterable[Pixels], shape: tuple[int, ...], labels: Rows | None) -> None:
    """What numpy.savez writes, without holding the images."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("images.npy", "w", force_zip64=True) as member:
            _write_header(member, shape)
            for pixels in chunks:
                member.write(pixels.tobytes())
        if labels is not None:
            with archive.open("labels.npy", "w", force_zip64=True) as member:
                np.save(member, labels)


def write_benchmark(
    folder: Path,
    plan: Manifest,
    images_for: Callable[[str, int], Iterable[Pixels]],
    size: int,
    labels: Rows | None,
    clean: Iterable[Pixels] | None,
    force: bool,
) -> None:
    asked = plan.corruptions
    extras = [name for name, content in ((LABELS, labels), (CLEAN, clean)) if content is not None]
    plan = _make_room(folder, plan, [*extras, *(f"{name}.npy" for name in asked)], force)
    shape = (len(plan.severities) * plan.count, size, size, 3)
    left = [name for name in asked if not (folder / f"{name}.npy").exists()]
    require_disk(len(left) * int(np.prod(shape)), folder, f"Writing {len(left)} corruptions")
    remove_partial_files(folder)
    plan.write(folder)
    with Progress("Writing", len(left) * shape[0]) as progress:
        for name in left:
            with atomic_file(folder / f"{name}.npy") as file:
                _write_header(file, shape)
                for severity in plan.severities:
                    for pixels in images_for(name, severity):
                        file.write(pixels.data)
                        progress.advance(len(pixels), name)
    if labels is not None:
        with atomic_file(folder / LABELS) as file:
            np.save(file, np.tile(labels, len(plan.severities)))
    if clean is not None:
        _write_clean(folder / CLEAN, clean, (plan.count, size, size, 3), labels)
    replace(plan, complete=True).write(folder)
