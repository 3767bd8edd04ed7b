"""Keeping users' names as plain text, wherever they are shown."""

import re

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def printable(text: str) -> str:
    """One line, with nothing that a terminal would obey or UTF-8 cannot hold."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text)


def spreadsheet_text(text: str, guard: str = "'") -> str:
    return guard + text if text.lstrip(" ").startswith(FORMULA_STARTS) else text
