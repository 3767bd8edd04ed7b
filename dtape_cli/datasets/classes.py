"""Matching the data's labels to the classifier's outputs, without ever shifting them unnoticed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dtape_cli.datasets.base import Source
from dtape_cli.datasets.class_names import IMAGENET_CLASSES, WORDNET_ID, ClassNames, imagenet_names
from dtape_cli.datasets.names import ALL_CORRUPTIONS
from dtape_cli.datasets.pixels import Rows
from dtape_cli.errors import UserError

CLASSES_MEND = "Give `classes` FILE with the classifier's class names, one a line in output order, or add `no_labels`."
COMPLETE_LABEL_SET = 10  # labels 0..9 with no gap are a whole task, and not a part of a larger one
NOT_CLASSES = {  # a train, snow or fog may well be one
    *("training", "val", "validation", "test", "testing", "images", "unlabelled", "unlabeled"),
    *(name for name in ALL_CORRUPTIONS if "_" in name),
}
MOST_SHOWN = 10
UNLABELLED = -1


@dataclass
class Classes:
    labels: Rows | None  # of each row, as an output of the classifier, or UNLABELLED
    names: dict[int, str]  # of the outputs, where known
    folders: dict[str, int]  # the output of each class folder
    rule: str = ""
    subset: list[int] | None = None  # the outputs that count, if not all do. `labels` then index these

    def output(self, label: int) -> int:
        return label if self.subset is None else self.subset[label]

    def name(self, label: int) -> str:
        return self.names.get(self.output(label), f"class {self.output(label)}")

    def short_name(self, label: int) -> str:
        """ImageNet's names list synonyms, which would bury a sentence or a caption."""
        name = self.name(label)
        return name.partition(", ")[0] if len(self.names) == IMAGENET_CLASSES else name

    def __str__(self) -> str:
        pairs = [f"{folder} = {output}" for folder, output in self.folders.items()]
        rest = f", and {len(pairs) - MOST_SHOWN:,} more" if len(pairs) > MOST_SHOWN else ""
        return f"Class folders as outputs, by {self.rule}: {', '.join(pairs[:MOST_SHOWN])}{rest}."


def outputs_by_name(folders: Sequence[str], names: ClassNames | None) -> dict[str, int] | None:
    if names is None or not all(map(names.outputs_called, folders)):
        return None
    for folder in folders:
        if len(outputs := names.outputs_called(folder)) > 1:
            raise UserError(
                f"The name '{folder}' fits the outputs {' and '.join(map(str, sorted(outputs)))} in {names.origin}. "
                "Give `classes` FILE in which each has its own name."
            )
    return {folder: min(names.outputs_called(folder)) for folder in folders}


def _by_number(folders: Sequence[str], outputs: int, data: str) -> dict[str, int] | None:
    if not all(folder.isdecimal() for folder in folders):
        return None
    if len(folders) == outputs and sorted(folders, key=int) != sorted(folders):
        raise UserError(f"The folders of {data} sort differently as numbers and as text. {CLASSES_MEND}")
    return {folder: int(folder) for folder in folders} if max(map(int, folders)) < outputs else None


def _by_order(folders: Sequence[str], outputs: int, data: str) -> dict[str, int]:
    if others := [folder for folder in folders if folder.lower() in NOT_CLASSES]:
        raise UserError(
            f"The folder '{others[0]}' of {data} does not look like a class. Give `data` the folder that holds the "
            f"class folders. Otherwise: {CLASSES_MEND}"
        )
    if len(folders) != outputs:
        raise UserError(
            f"{data} has {len(folders)} class folders with pictures and the classifier has {outputs} outputs, so "
            f"which is which is ambiguous. {CLASSES_MEND}"
        )
    return {folder: index for index, folder in enumerate(sorted(folders))}


def _match_folders(source: Source, outputs: int, names: ClassNames | None, is_given: bool) -> Classes:
    """`class_folders` are the paths of the folders that hold pictures. The class is their first part, or their last."""
    assert source.class_folders is not None and source.labels is not None
    used, rows = np.unique(source.labels, return_inverse=True)
    paths = [source.class_folders[index] for index in used.tolist()]
    tops, leaves = ([path.split("/")[end] for path in paths] for end in (0, -1))
    if names is None and outputs == IMAGENET_CLASSES and any(all(map(WORDNET_ID.fullmatch, p)) for p in (tops, leaves)):
        names = imagenet_names()

    def matched(parts: list[str], folders: dict[str, int], rule: str) -> Classes:
        labels = np.array([folders[part] for part in parts])[rows]
        return Classes(labels, names.shown if names else {v: k for k, v in folders.items()}, folders, rule)

    by_top, by_leaf = (outputs_by_name(sorted(set(parts)), names) for parts in (tops, leaves))
    if names and (by_top or by_leaf) and (tops == leaves or not (by_top and by_leaf)):
        return matched(tops if by_top else leaves, by_top or by_leaf or {}, names.origin)
    if groups := [path for path, top in zip(paths, tops, strict=True) if top not in paths]:
        raise UserError(
            f"{source.name} has folders that only hold other folders (such as {groups[0]}), so it is ambiguous which "
            f"are the classes. Give `data` the folder that holds the class folders. Otherwise: {CLASSES_MEND}"
        )
    folders = sorted({path.split("/")[0] for path in source.class_folders})  # a part of a set keeps the whole's order
    if not is_given and (numbered := _by_number(folders, outputs, source.name)):
        return matched(tops, numbered, "number")
    if names:
        unknown = next((top for top in tops if not names.outputs_called(top)), tops[0])
        mend = "Add it, or add `no_labels`." if is_given else CLASSES_MEND
        raise UserError(f"The folder '{unknown}' is not in {names.origin}. {mend}")
    return matched(tops, _by_order(folders, outputs, source.name), "sorted order")


def resolve_classes(
    source: Source,
    outputs: int,
    given: ClassNames | None,
    own: ClassNames | None,
    with_labels: bool,
    is_part: bool = False,
) -> Classes:
    """`given` names come from the user, and `own` ones from the classifier. `is_part`: of its classes."""
    names = given or own
    labels = source.labels if with_labels else None
    if labels is not None and source.class_folders is not None:
        return _match_folders(source, outputs, names, given is not None)
    if labels is not None:
        needed = max(source.class_count or 0, int(labels.max()) + 1)
        is_whole_task = source.class_count or len(np.unique(labels)) == needed >= COMPLETE_LABEL_SET
        if outputs < needed or (outputs > needed and is_whole_task and given is None and not is_part):
            raise UserError(
                f"The classifier has {outputs} classes, and {source.name} has {needed}. Use a classifier made for "
                "this data or add `no_labels`; for a part of the classifier's classes, give `classes` FILE."
            )
    return Classes(labels, names.shown if names else {}, {})
