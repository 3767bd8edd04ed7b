"""Matching the data's labels to the classifier's outputs, without ever shifting them unnoticed."""

import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dtape_cli.datasets.base import Source
from dtape_cli.datasets.pixels import Rows
from dtape_cli.errors import UserError, first_line
from dtape_cli.progress import log

CLASSES_MEND = "Give --classes FILE with the classifier's class names, one a line in output order, or add --no-labels."
COMPLETE_LABEL_SET = 10  # labels 0..9 with no gap are a whole task, and not a part of a larger one


def read_class_names(path: Path, outputs: int) -> dict[str, int]:
    """One name a line in output order; or JSON: such a list, or an object from name to output."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
        listed = json.loads(text) if path.suffix.lower() == ".json" else text.splitlines()
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Check the path, and save it as UTF-8.") from error
    if isinstance(listed, dict) and all(type(index) is int and 0 <= index < outputs for index in listed.values()):
        return listed
    if not isinstance(listed, list):
        raise UserError(f"{path} must map each class name to an output from 0 to {outputs - 1}. Mend it.")
    names = [str(name).strip() for name in listed if str(name).strip()]
    if len(names) != outputs:
        raise UserError(f"{path} has {len(names)} names, and the classifier has {outputs} outputs. List one for each.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path} lists '{repeated[0]}' twice. Give each output its own name.")
    return {name: index for index, name in enumerate(names)}


def _names_from_folders(folders: Sequence[str], outputs: int, usual: Sequence[str], data: str) -> dict[str, int]:
    if all(folder.lower() in usual for folder in folders):
        return {name: index for index, name in enumerate(usual)} | {f: usual.index(f.lower()) for f in folders}
    by_order = {folder: index for index, folder in enumerate(folders)}
    if all(folder.isdecimal() and int(folder) < outputs for folder in folders):
        by_number = {folder: int(folder) for folder in folders}
        if len(folders) == outputs and by_number != by_order:
            raise UserError(f"The folders of {data} sort differently as numbers and as text. {CLASSES_MEND}")
        return by_number
    if len(folders) != outputs:
        raise UserError(
            f"{data} has {len(folders)} class folders and the classifier has {outputs} outputs, so which is which "
            f"is ambiguous. {CLASSES_MEND}"
        )
    log.info("Class folders are matched to the outputs in sorted order; --classes FILE sets another.")
    return by_order


def resolve_classes(
    source: Source, outputs: int, classes_file: Path | None, usual_names: Sequence[str], with_labels: bool
) -> tuple[Rows | None, dict[int, str]]:
    """Each row's label as an output of the classifier, and the names of the outputs where they are known."""
    names = read_class_names(classes_file, outputs) if classes_file else None
    labels = source.labels if with_labels else None
    if labels is not None and source.class_folders is not None:
        folders = source.class_folders
        names = names or _names_from_folders(folders, outputs, usual_names, source.name)
        if unknown := [folders[index] for index in np.unique(labels) if folders[index] not in names]:
            raise UserError(f"The folder '{unknown[0]}' is not in {classes_file}. Add it, or add --no-labels.")
        labels = np.array([names.get(folder, -1) for folder in folders])[labels]
    elif labels is not None:
        needed = max(source.class_count or 0, int(labels.max()) + 1)
        is_whole_task = source.class_count or len(np.unique(labels)) == needed >= COMPLETE_LABEL_SET
        if outputs < needed or (outputs > needed and is_whole_task and names is None):
            raise UserError(
                f"The classifier has {outputs} classes, and {source.name} has {needed}. Use a classifier made for "
                "this data or add --no-labels; for a part of the classifier's classes, give --classes FILE."
            )
    return labels, {index: name for name, index in names.items()} if names else dict(enumerate(usual_names))
