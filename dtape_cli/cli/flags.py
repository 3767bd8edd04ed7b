"""The library's messages name its arguments, as `size` or `size=224`. A command's user knows those as flags."""

import re
from collections.abc import Collection
from functools import cache
from typing import Any

import typer

from dtape_cli.text import printable

ARGUMENT = re.compile(r"`([a-z_]+)(?:=\[?([^`\]]+)\]?)?`(, (?=`[a-z_]+=))?")


def with_flags(message: str, flags: Collection[str]) -> str:
    def spelt(match: re.Match[str]) -> str:
        name, value, comma = match.groups()
        flag = "--" + name.replace("_", "-")
        if flag not in flags:
            return match[0]
        return (f"{flag} {value}" if value else flag) + (" " if comma else "")

    return ARGUMENT.sub(spelt, message)


@cache
def _flags() -> set[str]:
    from dtape_cli.cli.app import app

    commands: list[Any] = [typer.main.get_command(app)]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
    return {flag for command in commands for parameter in command.params for flag in parameter.opts}


def for_the_terminal(message: str) -> str:
    return printable(with_flags(message, _flags()) if "`" in message else message)
