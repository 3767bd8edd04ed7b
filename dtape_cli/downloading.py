"""Downloads that resume, are checked, and get their name only on success."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from dtape_cli.digests import file_digest
from dtape_cli.errors import UserError, first_line
from dtape_cli.progress import log


def refuse_error_page(path: Path, origin: object = None) -> None:
    """Hosts answer a quota or a wrong link with a web page, which then lies there under the file's name."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(512).lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
                raise UserError(
                    f"{origin or path} is an HTML page, not the file: the host may be limiting downloads. "
                    "Get the file in a browser, and give it to `dtape fetch --file`."
                )


def require_checksum(path: Path, checksum: str, origin: object) -> None:
    algorithm, _, expected = checksum.partition(":")
    found = file_digest(path, algorithm)
    if found != expected:
        raise UserError(f"{origin} has the checksum {found}, not the published {expected}. Download it again.")


def download(url: str, path: Path, check: Callable[[Path], None]) -> None:
    import gdown

    unchecked = path.with_name(f".{path.name}.download")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not unchecked.exists():
        log.info(f"Downloading {url}")
        try:
            with redirect_stdout(sys.stderr):
                gdown.download(url, str(unchecked), quiet=not sys.stderr.isatty(), resume=True, use_cookies=False)
        except Exception as error:  # gdown's own errors, and those of its HTTP library
            if isinstance(error, OSError) and error.errno:
                raise
            raise UserError(
                f"Cannot download {url} ({first_line(error)}). Run this again to resume; or get the file in a "
                "browser, and give it to `dtape fetch --file`."
            ) from error
    try:
        check(unchecked)
    except UserError:
        unchecked.unlink(missing_ok=True)
        raise
    unchecked.replace(path)
