"""Reading users' text, and keeping it plain text wherever it is shown."""

import re
import unicodedata
from pathlib import Path

from dtape_cli.errors import UserError, first_line

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def read_text(path: Path) -> str:
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Check the path, and save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """Those that are not blank."""
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    if not lines:
        raise UserError(f"{path} is empty. Write one entry a line.")
    return lines


def printable(text: str) -> str:
    """One line, with nothing that a terminal would obey or UTF-8 cannot hold."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


def as_utf8(name: str) -> str:
    """Bytes of a file's name that are not UTF-8 are written as in a URL."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", name)


def spreadsheet_text(text: str, guard: str = "'") -> str:
    text = as_utf8(text)
    return guard + text if text.lstrip(" ").startswith(FORMULA_STARTS) else text
