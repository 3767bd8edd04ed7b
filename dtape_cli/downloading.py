"""Downloads that resume, are checked, and get their name only on success."""

import html
import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from dtape_cli import __version__
from dtape_cli.digests import file_digest
from dtape_cli.errors import UserError, first_line
from dtape_cli.progress import Progress, log
from dtape_cli.text import printable

PATIENCE_SECONDS = 60
PIECE_BYTES, MEGABYTE = 2**16, 10**6
PAGE_STARTS = (b"<!doctype", b"<html", b"<?xml")
MOST_PAGE_BYTES, MOST_QUOTED = 2**16, 300


def _words_of(page: str) -> str:
    text = re.sub(r"(?is)<(script|style)\b.*?(</\1>|$)|<[^<>]*>", " ", page)
    return printable(" ".join(html.unescape(text).split()))[:MOST_QUOTED]


def refuse_error_page(path: Path, origin: object = None) -> None:
    """Hosts answer a quota or a wrong link with a web page, which then lies there under the file's name."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(MOST_PAGE_BYTES).lstrip(b"\xef\xbb\xbf \t\r\n")
    if start.lower().startswith(PAGE_STARTS):
        raise UserError(
            f'{origin or path} is an HTML page, not the file. It says "{_words_of(start.decode(errors="replace"))}". '
            "Get the file in a browser, and give it to `dtape fetch --file`."
        )


def require_checksum(path: Path, checksum: str, origin: object) -> None:
    algorithm, _, expected = checksum.partition(":")
    found = file_digest(path, algorithm)
    if found != expected:
        raise UserError(f"{origin} has the checksum {found}, not the published {expected}. Download it again.")


def _receive_the_rest(url: str, part: Path) -> None:
    import requests

    held = part.stat().st_size if part.exists() else 0
    # Zenodo refuses clients that pose as browsers. A range counts bytes as they are stored.
    headers = {"User-Agent": f"dtape/{__version__}", "Accept-Encoding": "identity"}
    headers |= {"Range": f"bytes={held}-"} if held else {}
    with requests.get(url, headers=headers, stream=True, timeout=PATIENCE_SECONDS) as response:
        if held and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # it is whole already
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            held = 0
        total = held + int(response.headers.get("Content-Length", 0))
        progress = Progress("Downloading, in MB", total // MEGABYTE, held // MEGABYTE)
        with progress, part.open("ab" if held else "wb") as file:
            for piece in response.iter_content(PIECE_BYTES):
                file.write(piece)
                progress.advance(file.tell() // MEGABYTE - progress.done)


def download(url: str, path: Path, check: Callable[[Path], None]) -> None:
    from requests import RequestException

    part = path.with_name(f".{path.name}.download")
    path.parent.mkdir(parents=True, exist_ok=True)
    log.info(f"Downloading {url}")
    try:
        _receive_the_rest(url, part)
    except RequestException as error:
        raise UserError(
            f"Cannot download {url} ({first_line(error)}). Run this again to resume; or get the file in a "
            "browser, and give it to `dtape fetch --file`."
        ) from error
    try:
        check(part)
    except UserError:
        part.unlink(missing_ok=True)
        raise
    part.replace(path)
