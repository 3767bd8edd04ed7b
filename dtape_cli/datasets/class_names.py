"""The names of a classifier's outputs, from the files in which people keep them."""

import ast
import csv
import json
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from dtape_cli.errors import UserError, first_line
from dtape_cli.text import read_text

IMAGENET_CLASSES = 1000
WORDNET_ID = re.compile(r"n\d{8}")
NUMBERED_LINE = re.compile(r"(\d+)\s*[\s:,;]\s*(\S.*)")
INDEX_KEYS = ("index", "idx", "id", "class_id", "label_id", "label")
NAME_KEYS = ("name", "class_name", "class", "label", "display_name", "wnid", "synset", "id")

Entries = list[tuple[int, list[str]]]  # an output, and what it is called


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _aliases(name: str) -> list[str]:
    """ImageNet's lists give a WordNet id, synonyms with commas between, or both."""
    first, _, rest = name.partition(" ")
    if rest and WORDNET_ID.fullmatch(first):
        return [*_aliases(rest.strip()), first]
    return [name, *(part.strip() for part in name.split(","))]


@dataclass
class ClassNames:
    entries: Entries
    origin: str = "the classifier's own names"

    @classmethod
    def listed(cls, names: Sequence[str]) -> "ClassNames":
        return cls([(index, [name]) for index, name in enumerate(names)])

    @cached_property
    def shown(self) -> dict[int, str]:
        """One name an output, in words where there are any."""
        return {
            index: min((alias for name in names for alias in _aliases(name)), key=lambda a: bool(WORDNET_ID.match(a)))
            for index, names in reversed(self.entries)
        }

    @cached_property
    def _lookups(self) -> list[dict[str, set[int]]]:
        """The strictest first."""
        exact, folded, first, others = (defaultdict[str, set[int]](set) for _ in range(4))
        for index, names in self.entries:
            for name in names:
                exact[name].add(index)
                folded[_folded(name)].add(index)
                aliases = _aliases(name)
                first[_folded(aliases[1])].add(index)
                for alias in aliases:
                    others[_folded(alias)].add(index)
        return [exact, folded, first, others]

    def outputs_called(self, name: str) -> set[int]:
        exact, *loose = self._lookups
        return exact.get(name) or next((found[_folded(name)] for found in loose if _folded(name) in found), set())


@cache
def imagenet_names() -> ClassNames:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        from timm.data import ImageNetInfo

    info = ImageNetInfo()
    pairs = zip(info.label_descriptions(), info.label_names(), strict=True)
    return ClassNames([(index, list(pair)) for index, pair in enumerate(pairs)], "ImageNet's names")


def _is_index(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value.isdecimal())


def _names_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = [value[key] for key in NAME_KEYS if key in value and not _is_index(value[key])]
    names = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str | int) for name in names):
        raise ValueError(f"an entry has no name under any of {', '.join(NAME_KEYS)}")
    return [unicodedata.normalize("NFC", str(name).strip()) for name in names]


def _from_records(records: Sequence[Any]) -> Entries:
    """Each has its index as a field, or else they are in output order."""
    for key in INDEX_KEYS:
        if all(isinstance(record, dict) and _is_index(record.get(key)) for record in records):
            return [(int(record[key]), _names_in(record)) for record in records]
    return list(enumerate(map(_names_in, records)))


def _from_document(document: Any) -> Entries:
    for key in ("id2label", "class_to_idx", "label2id", "label_names", "class_names", "classes", "labels", "names"):
        if isinstance(document, dict) and isinstance(document.get(key), dict | list):
            return _from_document(document[key])
    if isinstance(document, list):
        return _from_records(document)
    if isinstance(document, dict) and all(type(index) is int for index in document.values()):
        return [(index, _names_in(name)) for name, index in document.items()]
    if isinstance(document, dict) and all(map(_is_index, document)):
        return [(int(index), _names_in(names)) for index, names in document.items()]
    raise ValueError("it is neither a list of names nor a mapping between names and outputs")


def _from_lines(lines: list[str]) -> Entries:
    numbered = [match for line in lines if (match := NUMBERED_LINE.fullmatch(line))]
    numbers = sorted(int(match[1]) for match in numbered)
    if numbers == list(range(len(lines))):  # other numbers are part of the names
        return [(int(match[1]), [match[2], match[0]]) for match in numbered]
    if any(re.match(rf"{WORDNET_ID.pattern}\s+\d+\s", line) for line in lines[:1]):
        raise ValueError("it is in the ImageNet devkit's order, which classifiers do not use")
    return [(index, [line.replace("\t", " ")]) for index, line in enumerate(lines)]


def _from_table(lines: Iterable[str], outputs: int) -> Entries:
    lines = [line for line in lines if line.strip(",;\t")]
    if not lines:
        return []
    rows = list(csv.reader(lines, delimiter=max(",;\t", key=lines[0].count)))
    header = [_folded(cell).replace(" ", "_") for cell in rows[0]]
    if len(rows) == outputs + 1 and set(header) & set(NAME_KEYS):
        return _from_records([dict(zip(header, map(str.strip, row), strict=False)) for row in rows[1:]])
    return _from_lines([" ".join(row).strip() for row in rows])


def _entries(text: str, suffix: str, outputs: int) -> Entries:
    if suffix == ".json":
        return _from_document(json.loads(text))
    if text.startswith(("{", "[")):  # printed from Python
        return _from_document(ast.literal_eval(text))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return _from_table(lines, outputs) if suffix in (".csv", ".tsv") else _from_lines(lines)


def read_class_names(path: Path, outputs: int) -> ClassNames:
    text = read_text(path).strip()
    try:
        entries = _entries(text, path.suffix.lower(), outputs)
    except (ValueError, SyntaxError, TypeError, RecursionError, csv.Error) as error:
        raise UserError(
            f"{path} is no list of classes: {first_line(error)}. Write one name a line, in output order."
        ) from error
    indices = {index for index, _ in entries}
    is_mapping = text.startswith("{")  # which may name just some outputs
    if len(entries) != outputs and not (is_mapping and entries):
        raise UserError(
            f"{path} has {len(entries)} names, and the classifier has {outputs} outputs. List one for each."
        )
    if min(indices) < 0 or max(indices) >= outputs:
        raise UserError(f"{path} must map each class name to an output from 0 to {outputs - 1}. Mend it.")
    return ClassNames(entries, path.name)
