"""A text file that selects images, and gives their order."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from dtape_cli.errors import UserError
from dtape_cli.text import as_utf8, read_lines


@dataclass(frozen=True)
class FileList:
    path: Path
    names: list[str]

    @classmethod
    def read(cls, path: Path) -> "FileList":
        """One path a line, relative to the folder of images, with either kind of slash."""
        names = [PureWindowsPath(line).as_posix() for line in read_lines(path)]
        name, times = Counter(names).most_common(1)[0]
        if times > 1:
            raise UserError(f"{path} lists {name} {times} times. List each image once.")
        return cls(path, names)

    def select(self, files: list[str], root: Path) -> list[str]:
        held = {unicodedata.normalize("NFC", as_utf8(file)): file for file in files}
        if absent := [name for name in self.names if name not in held]:
            raise UserError(
                f"{len(absent):,} of the {len(self.names):,} images in {self.path} are not in {root}, such as "
                f"'{absent[0]}'. Write each path as it goes on from that folder, as in {files[0]}."
            )
        return [held[name] for name in self.names]
