"""The `dtape` command: its verbs, and how their failures end."""

import errno
import functools
import inspect
import logging
import os
import shutil
import sys
import textwrap
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, NoReturn

import typer

from dtape_cli import __version__
from dtape_cli.allocator import tune_allocator
from dtape_cli.cli import adapt, adistance, cache, corrupt, demo, fetch, project, report, reproduce, train
from dtape_cli.cli.flags import for_the_terminal
from dtape_cli.cli.output import rendered
from dtape_cli.cli.streams import outlast_closed_streams
from dtape_cli.errors import UserError, first_line, is_out_of_memory
from dtape_cli.interruption import Terminated, raise_on_ending

GO_ON = "Finished work is kept: run the same command again to go on."
NAMING_A_RUN = (
    "--method",
    "--model",
    "--weights",
    "--data",
    "--setting",
    "--sampler",
    "--seed",
    "--lr",
    "--state",
    "--labels",
)
DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _stop(message: str, status: int = 2) -> NoReturn:
    print(for_the_terminal(message), file=sys.stderr)
    raise typer.Exit(status)


def _run(function: Callable[..., None], arguments: dict[str, Any]) -> None:
    try:
        function(**arguments)
    except UserError as error:
        _stop(f"Error: {error}")
    except KeyboardInterrupt as interrupt:
        _stop(f"Stopped. {GO_ON}", interrupt.status if isinstance(interrupt, Terminated) else 130)
    except OSError as error:
        if error.errno in (None, errno.EPIPE):
            raise
        mend = (
            f"Free some disk space. {GO_ON}" if error.errno in DISK_IS_FULL else "Check the path and its permissions."
        )
        _stop(f"Error: {error.filename or 'dtape'}: {error.strerror}. {mend}")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        _stop(f"Error: out of memory ({first_line(error)}). Lower --batch-size or --limit. Projections are kept.")


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """Spread each group of options out into the signature that Typer reads, and gather it again for the call."""
    parameters = inspect.signature(function).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in parameters if is_dataclass(p.annotation)}

    @functools.wraps(function)
    def wrapper(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in fields(group)})
        _run(function, arguments)

    spread = [
        member.replace(kind=member.KEYWORD_ONLY)
        for p in parameters
        for member in (inspect.signature(p.annotation).parameters.values() if p.name in groups else [p])
    ]
    wrapper.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {member.name: member.annotation for member in spread}
    return wrapper


class _Command(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of a repeated option, the last would win. That drops a run that the user expected."""
        given = [argument.partition("=")[0] for argument in args]
        for parameter in self.params:
            is_single = not getattr(parameter, "multiple", False)
            if is_single and parameter.opts[0] in NAMING_A_RUN and given.count(parameter.opts[0]) > 1:
                _stop(
                    f"Error: {parameter.opts[0]} is given more than once. Give one value, and run again for the other."
                )
        return super().parse_args(ctx, args)

    def get_help(self, ctx: Any) -> str:
        from dtape_cli.cli.help import help_parts

        return rendered(help_parts(self, ctx))


def _group() -> typer.Typer:
    # Typer's own Rich help imports too much to be quick.
    return typer.Typer(
        rich_markup_mode=None, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )


app, cache_app = _group(), _group()
for verb in (
    demo.demo,
    project.project,
    adapt.adapt,
    train.train,
    adistance.adistance,
    report.report,
    reproduce.reproduce,
    corrupt.corrupt,
    fetch.fetch,
):
    app.command(cls=_Command)(_command(verb))
for action in (cache.list_, cache.verify, cache.export, cache.prune):
    cache_app.command(action.__name__.rstrip("_"), cls=_Command)(_command(action))
app.add_typer(cache_app, name="cache", help=cache.__doc__)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dtape {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Keep an image classifier accurate when its inputs drift, with no labels and no source data.

    \b
    dtape demo
    dtape adapt --data photos/ --model my_net.py:build --predictions out.csv
    """
    logger = logging.getLogger("dtape")
    logger.handlers, logger.propagate = [_Notes()], False
    logger.setLevel(logging.INFO)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        note = prefix + for_the_terminal(record.getMessage()).rstrip()
        if sys.stderr.isatty():  # paths stay whole, so that they can be copied
            width = shutil.get_terminal_size().columns
            note = textwrap.fill(note, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        print(note, file=sys.stderr)  # above any progress bar


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    tune_allocator()
    outlast_closed_streams()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    raise_on_ending()
    app(prog_name="dtape")
