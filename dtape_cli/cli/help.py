"""A command's help, with its options in groups."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from dtape_cli.cli.options import GROUPS

NAMES_WIDTH = 25


def help_parts(command: Any, context: Any) -> Iterator[RenderableType]:
    yield Text(f"Usage: {context.command_path} {' '.join(command.collect_usage_pieces(context))}\n", "bold")
    description, _, examples = inspect.cleandoc(command.help).partition("\b\n")
    yield Text(description.strip())
    titles = {name: title for title, names in GROUPS.items() for name in names.split()}
    groups = defaultdict(list)
    for parameter in command.get_params(context):
        is_argument = parameter.param_type_name == "argument"
        groups["Arguments" if is_argument else titles.get(parameter.name, "Options")].append(parameter)
    for title in filter(groups.get, ("Arguments", "Options", *GROUPS)):
        table = Table.grid(padding=(0, 2))
        table.add_column(width=NAMES_WIDTH, style="cyan", overflow="fold")
        for parameter in groups[title]:
            table.add_row(*map(Text, parameter.get_help_record(context)))
        yield Text(f"\n{title}", "bold")
        yield Padding.indent(table, 2)
    yield Text("\nExamples", "bold")
    yield Padding.indent(Text(examples.rstrip()), 2)
