"""Fetching one file over HTTP, going on where an earlier attempt broke off unless the file has changed since."""

import http.client
import os
import shutil
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from boxwright.utils.errors import Failure, InputError
from boxwright.utils.system import console

_ATTEMPTS = 4  # in a row that get no further
_TIMEOUT_SECONDS = 60
_BLOCK = 1 << 20
_OVERLAP = 256  # bytes that are fetched again and compared, which also keeps the range valid for a whole file


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Python 3.10 does not follow 308, which for a GET means what 307 does."""

    def http_error_308(self, request: Any, reply: Any, code: int, message: str, headers: Any) -> Any:
        return self.http_error_307(request, reply, 307, message, headers)


class _Partial:
    """The bytes that have arrived, and beside them the server's name for that version of the file."""

    def __init__(self, file: Path) -> None:
        self.path = file.with_name(f"{file.name}.part")
        self.version_path = file.with_name(f"{file.name}.part-version")

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    @property
    def version(self) -> str:
        return self.version_path.read_text("latin-1") if self.version_path.exists() else ""

    def start(self, version: str) -> None:
        self.path.write_bytes(b"")
        self.version_path.write_text(version, "latin-1")

    def read_from(self, offset: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read()

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self.version_path.unlink(missing_ok=True)


def fetch(url: str, file: Path, remedy: str) -> None:
    """Download to `file`, going on from what an earlier attempt left."""
    if mirror := os.environ.get("BOXWRIGHT_MIRROR"):
        url = f"{mirror.rstrip('/')}/{file.name}"
    partial = _Partial(file)
    furthest = failures = 0
    while True:
        try:
            if not (partial.size and _resume(url, partial)):
                partial.discard()
                with _open(url, {}) as response:
                    partial.start(_version(response))
                    _append(response, partial, _length(response))
            break
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            failures = 0 if partial.size > furthest else failures + 1
            furthest = max(furthest, partial.size)
            if not partial.size:
                partial.discard()
            if not partial.size or failures == _ATTEMPTS:
                raise InputError(f"cannot be fetched: {getattr(error, 'reason', error)}", remedy, url) from None
            if failures:
                console.notice(f"{file.name}: {getattr(error, 'reason', error)}. Trying again.")
            time.sleep(failures)
    partial.path.replace(file)
    partial.discard()


def need_space(folder: Path, byte_count: int, remedy: str = "Make room.") -> None:
    free = shutil.disk_usage(folder).free
    if byte_count > free:
        raise Failure(f"{folder}: {console.size(byte_count)} are needed and {console.size(free)} are free. {remedy}")


def _resume(url: str, partial: _Partial) -> bool:
    """Fetch the rest. Returns False if the server no longer has the file that the first part came from."""
    offset = max(partial.size - _OVERLAP, 0)
    headers = {"Range": f"bytes={offset}-"}
    if partial.version:
        headers["If-Range"] = partial.version
    try:
        response = _open(url, headers)
    except urllib.error.HTTPError as error:
        if error.code == http.client.REQUESTED_RANGE_NOT_SATISFIABLE:  # the file has shrunk
            return False
        raise
    with response:
        if response.status != http.client.PARTIAL_CONTENT:  # it has changed, or the server knows no ranges
            partial.start(_version(response))
            _append(response, partial, _length(response))
            return True
        # Not every server heeds If-Range, and not every one names versions.
        if partial.version and _version(response) not in ("", partial.version):
            return False
        overlap = partial.read_from(offset)
        fetched_again = response.read(len(overlap))
        if len(fetched_again) < min(len(overlap), _length(response)):
            raise ConnectionError("the connection broke")
        if fetched_again != overlap:
            return False
        _append(response, partial, offset + _length(response))
    return True


def _open(url: str, headers: dict[str, str]) -> Any:
    request = urllib.request.Request(url, headers=headers)
    return urllib.request.build_opener(_Redirects).open(request, timeout=_TIMEOUT_SECONDS)


def _version(response: Any) -> str:
    """What If-Range takes: an ETag that is not weak, or a date."""
    tag = response.headers.get("ETag", "")
    return str(tag if tag and not tag.startswith("W/") else response.headers.get("Last-Modified", ""))


def _length(response: Any) -> int:
    """The bytes in a response, or 0 if it does not say."""
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else 0


def _append(response: Any, partial: _Partial, whole_size: int) -> None:
    need_space(partial.path.parent, whole_size - partial.size)
    bar = console.progress(partial.path.stem, whole_size or None, initial=partial.size, unit="B", unit_scale=True)
    with partial.path.open("ab") as file, bar:
        while block := response.read1(_BLOCK):
            bar.update(file.write(block))
    if partial.size < whole_size:
        raise ConnectionError("the connection broke")
