"""The library's messages name its arguments, as `size` or `size=224`. A command's user knows those as flags."""

import re
from collections.abc import Collection

ARGUMENT = re.compile(r"`([a-z_]+)(?:=\[?([^`\]]+)\]?)?`(, (?=`[a-z_]+=))?")


def with_flags(message: str, flags: Collection[str]) -> str:
    def spelt(match: re.Match[str]) -> str:
        name, value, comma = match.groups()
        flag = "--" + name.replace("_", "-")
        if flag not in flags:
            return match[0]
        return (f"{flag} {value}" if value else flag) + (" " if comma else "")

    return ARGUMENT.sub(spelt, message)
