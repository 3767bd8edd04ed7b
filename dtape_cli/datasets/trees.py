"""Benchmarks in ImageNet-C's layout: [GROUP/]CORRUPTION/SEVERITY/CLASS/FILE, whole or in part."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dtape_cli.datasets.base import Shift, Source
from dtape_cli.datasets.class_names import WORDNET_ID
from dtape_cli.datasets.file_list import FileList
from dtape_cli.datasets.folders import FolderSource, subfolders
from dtape_cli.datasets.names import ALL_CORRUPTIONS, IMAGENET_C_SIZE, SEVERITIES
from dtape_cli.datasets.pixels import WHOLE, Framing, Keys, Pixels, Rows
from dtape_cli.errors import UserError

SEVERITY_NAMES = [str(severity) for severity in SEVERITIES]
MOST_CORRUPTIONS = 100  # more folders than this are classes, and not worth looking into
WEATHER = ("snow", "frost", "fog")  # which may well be classes

Tree = dict[Shift, Path]


def _shifts_of(folder: Path) -> Tree:
    """Empty unless this is a corruption's folder."""
    inner = subfolders(folder)
    if not all(one.name in SEVERITY_NAMES for one in inner):
        return {}
    return {Shift(folder.name, int(one.name)): one for one in inner}


def _are_corruptions(tree: Tree, folders: list[Path]) -> bool:
    """Class folders, too, may hold numbered ones."""
    names = {shift.corruption for shift in tree}
    if names & (set(ALL_CORRUPTIONS) - set(WEATHER)):
        return True
    first, last = ([one.name for one in subfolders(folder)] for folder in (min(tree.values()), max(tree.values())))
    if first and all(map(WORDNET_ID.fullmatch, first)):
        return True
    if names <= set(WEATHER):
        return bool(first) or (len(names) == 1 == len(folders))
    return len(first) > 1 and first == last and len(names) == len(folders)


def find_tree(root: Path) -> Tree:
    """The folder of each shift. Empty for any other kind of folder."""
    folders = subfolders(root)
    if root.name in ALL_CORRUPTIONS and (own := _shifts_of(root)):
        return own
    tree: Tree = {}
    for folder in folders if len(folders) <= MOST_CORRUPTIONS else ():
        found = list(_shifts_of(folder).items())
        if not found:  # it may be a group
            members = [member for member in subfolders(folder) if member.name in ALL_CORRUPTIONS]
            found = [item for member in members for item in _shifts_of(member).items()]
        for shift, place in found:
            if not tree.setdefault(shift, place).samefile(place):
                raise UserError(f"{tree[shift]} and {place} are the same corruption. Move one of them away.")
    return tree if tree and _are_corruptions(tree, folders) else {}


class TreeSource(Source):
    """The first of the `wanted` shifts sets the pictures and their classes. Others are listed as they are needed."""

    has_files = True

    def __init__(
        self,
        root: Path,
        tree: Tree,
        with_labels: bool,
        bit_depth: int | None,
        listed: FileList | None,
        wanted: tuple[Sequence[str], Sequence[int]],
    ) -> None:
        self.name, self._tree = str(root), tree
        self._options = (with_labels, bit_depth, listed)
        held = {str(shift.corruption) for shift in tree}
        self.corruptions = [name for name in ALL_CORRUPTIONS if name in held] + sorted(held - set(ALL_CORRUPTIONS))
        self.severities = sorted({shift.severity or 0 for shift in tree})
        corruptions, severities = wanted
        candidates = (
            Shift(name, severity)
            for severity in (*severities, *reversed(self.severities))
            for name in (*corruptions, *self.corruptions)
        )
        shift = next(filter(self.has, candidates))
        self._first = first = FolderSource(tree[shift], *self._options)
        self._folders = {shift: first}
        self.count, self.is_listed = first.count, first.is_listed
        self.labels, self.class_folders = first.labels, first.class_folders

    def _classes_of(self, folder: FolderSource) -> list[str]:
        return [] if folder.labels is None else np.array(folder.class_folders)[folder.labels].tolist()

    def _folder(self, shift: Shift) -> FolderSource:
        if shift not in self._folders:
            if shift not in self._tree:
                raise UserError(
                    f"{self.name} has no {shift.corruption} at severity {shift.severity}. Add it, or name what you "
                    "have with `corruption` and `severity`."
                )
            folder, first = FolderSource(self._tree[shift], *self._options), self._first
            if folder.count != first.count or self._classes_of(folder) != self._classes_of(first):
                raise UserError(
                    f"{folder.name} ({folder.count:,} images) and {first.name} ({first.count:,}) do not hold the same "
                    "pictures in the same classes. Unpack the incomplete one again, or give `data` just one of them."
                )
            self._folders[shift] = folder
        return self._folders[shift]

    def is_like_imagenet_c(self) -> bool:
        has_its_classes = all(map(WORDNET_ID.fullmatch, self.class_folders or [""]))
        return has_its_classes and self.own_size() == IMAGENET_C_SIZE

    def has(self, shift: Shift) -> bool:
        return shift in self._tree

    def require(self, shift: Shift) -> None:
        self._folder(shift)

    def own_size(self) -> int | None:
        return self._first.own_size()

    def paths(self, shift: Shift) -> list[str]:
        return self._folder(shift).paths(shift)

    def stamps(self, shift: Shift, rows: Rows) -> Keys | None:
        return self._folder(shift).stamps(shift, rows)

    def read(self, shift: Shift, rows: Rows, size: int, framing: Framing = WHOLE) -> Pixels:
        return self._folder(shift).read(shift, rows, size, framing)
