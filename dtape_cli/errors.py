"""Errors that the user can mend."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The message names the cause and the mend. The command prints it and exits with status 2."""


class NewerFormatError(UserError):
    """A stored file comes from a later release. It is refused, and never taken for damage."""


def require_known_version(what: object, found: int, known: int) -> None:
    if found > known:
        raise NewerFormatError(
            f"{what} has format version {found}, and this dtape reads up to version {known}. Upgrade dtape."
        )


def require_choice(kind: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        close = difflib.get_close_matches(name, list(choices), n=1)
        hint = f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices) or '(none)'}."
        raise UserError(f"Unknown {kind} '{name}'. {hint}")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


@contextmanager
def explained(what: str, mend: str) -> Iterator[None]:
    """Turn a failure in the user's own code into one message."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"{what} ({describe(error)}). {mend}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an exception for this. Its libraries, MPS and each system's CPU say it in words."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "Invalid buffer size", "ALLOC_FAILED")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(w in str(error) for w in words))
