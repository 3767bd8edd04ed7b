"""Letting only some of a classifier's outputs count, as ImageNet-R and ImageNet-A do."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from dtape_cli.datasets.class_names import IMAGENET_CLASSES, WORDNET_ID, ClassNames, imagenet_names
from dtape_cli.datasets.classes import UNLABELLED, Classes
from dtape_cli.errors import UserError
from dtape_cli.text import read_lines

FROM_DATA = "data"


def _output_called(line: str, names: ClassNames | None, outputs: int, path: Path) -> int:
    first = line.split()[0]
    if WORDNET_ID.fullmatch(first) and outputs == IMAGENET_CLASSES:  # a name in words may follow
        line, names = first, names if names and names.outputs_called(first) else imagenet_names()
    found = names.outputs_called(line) if names else set()
    if not found and line.isdecimal() and int(line) < outputs:
        return int(line)
    if len(found) != 1:
        raise UserError(
            f"'{line}' in {path} names {len(found)} of the classifier's outputs, and must name one. Write one name, "
            "WordNet id or output number a line; `classes` gives the names."
        )
    return min(found)


def restricted(classes: Classes, choice: str, names: ClassNames | None, outputs: int) -> Classes:
    """`choice` is a file that lists the classes, or FROM_DATA for those that the data has."""
    if choice != FROM_DATA:
        path = Path(choice).expanduser()
        subset = sorted({_output_called(line, names, outputs, path) for line in read_lines(path)})
    elif classes.labels is None:
        raise UserError("The data has no labels to take the classes from. Give `class_subset` a file that lists them.")
    else:
        subset = sorted({*classes.folders.values(), *classes.labels.tolist()} - {UNLABELLED})
    if classes.labels is None:
        return replace(classes, subset=subset)
    if len(outside := np.setdiff1d(classes.labels, [UNLABELLED, *subset])):
        name = classes.names.get(int(outside[0]), outside[0])
        raise UserError(f"The data has images of the class {name}, which {choice} leaves out. Add it there.")
    labels = np.where(classes.labels == UNLABELLED, UNLABELLED, np.searchsorted(subset, classes.labels))
    return replace(classes, labels=labels, subset=subset)
