"""Fetching datasets and weights: resumable, checked, and unpacked where nothing can escape."""

import http.client
import os
import shutil
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from urllib.parse import urlsplit

import torch

from boxwright.utils.data.sources import paths
from boxwright.utils.errors import Failure, InputError, blame
from boxwright.utils.options.fields import option, parse
from boxwright.utils.system import console, files, text

MAX_EXPANSION = 100  # an archive may unpack to this many times its size
_ALWAYS_UNPACKED_BYTES = 100e6
_ATTEMPTS = 4
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Archive:
    """One item of a dataset yaml's `download`."""

    url: str = option("", "address of a zip file")
    sha256: str = option("", "its checksum")
    megabytes: float = option(0.0, "its size, which is told before anything is fetched", low=0)
    into: str = option("", "folder under the dataset's own to unpack into")
    provides: tuple[str, ...] = option((), "paths under the dataset's folder, any of which shows it to be unpacked")
    split: str = option("", "the only split that needs it")

    @property
    def name(self) -> str:
        return Path(urlsplit(self.url).path).name

    @property
    def has_address(self) -> bool:
        """Whether `url` is one web address of a file. YOLOv5's yamls have scripts in its place."""
        is_one_word = self.url.split() == [self.url]
        return self.url.startswith(("http://", "https://")) and is_one_word and bool(self.name)

    def is_in(self, root: Path) -> bool:
        return any((root / path).exists() for path in self.provides)


def datasets_folder() -> Path:
    return Path(os.environ.get("BOXWRIGHT_DATASETS") or "datasets").expanduser().absolute()


def archives(content: text.Mapping, needed: Sequence[str]) -> list[Archive]:
    """The archives that a dataset yaml lists for these splits. A script is no archive."""
    listed = content.get("download", [])
    found = []
    with blame("", content.lines.get("download", 0)):
        for item in listed if isinstance(listed, list) else [listed]:
            archive = Archive(**parse(Archive, item)) if isinstance(item, dict) else Archive(str(item).strip())
            if archive.has_address:
                _require_inside(archive.into, "'into'")
                found.append(archive)
    return [archive for archive in found if archive.split in ("", *needed)]


def unfinished(root: Path) -> bool:
    """Whether a fetch into this folder was cut off, so that it may look whole and not be."""
    return (root / ".unfinished").exists()


def fetch_dataset(wanted: Sequence[Archive], root: Path, hint: str) -> None:
    """Fetch and unpack what `root` lacks. An archive that the user put there is used, and kept."""
    root.mkdir(parents=True, exist_ok=True)
    with files.locked(root / ".lock"):
        missing = [archive for archive in wanted if _staging(root, archive).exists() or not archive.is_in(root)]
        remote = [archive for archive in missing if not (root / archive.name).exists()]
        if remote:
            _announce(remote, root, hint)
        (root / ".unfinished").touch()
        for archive in missing:
            if archive in remote:
                others = "".join(f"\n  {other.url}" for other in remote[remote.index(archive) :])
                fetch(archive.url, root / archive.name, f"Fetch these yourself and put them into {root}:{others}")
            _verify(root / archive.name, archive.sha256)
            _unpack(archive, root)
            if archive in remote:
                (root / archive.name).unlink()
        (root / ".unfinished").unlink()


def fetch(url: str, file: Path, remedy: str) -> None:
    """Download to `file`, going on from what an earlier attempt left."""
    if mirror := os.environ.get("BOXWRIGHT_MIRROR"):
        url = f"{mirror.rstrip('/')}/{file.name}"
    partial = file.with_name(file.name + ".part")
    partial.touch()
    failures = 0
    while True:
        had = partial.stat().st_size
        try:
            _continue(url, partial)
            partial.replace(file)
            return
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            have = partial.stat().st_size
            failures = 0 if have > had else failures + 1
            if not have:
                partial.unlink()
            if not have or failures == _ATTEMPTS:
                raise InputError(f"cannot be fetched: {getattr(error, 'reason', error)}", remedy, url) from None
            time.sleep(failures)


def _continue(url: str, partial: Path) -> None:
    have = partial.stat().st_size
    # Asking for the last byte again keeps the range valid when the file is already whole.
    request = urllib.request.Request(url, headers={"Range": f"bytes={have - 1}-"} if have else {})
    with urllib.request.urlopen(request, timeout=60) as response, partial.open("r+b") as file:
        start = file.seek(have - 1 if response.status == http.client.PARTIAL_CONTENT else 0)
        length = int(response.headers.get("Content-Length", 0))
        _need_space(partial.parent, start + length - have)
        with console.progress(partial.stem, start + length or None, initial=start, unit="B", unit_scale=True) as bar:
            while block := response.read1(_BLOCK):
                bar.update(file.write(block))
        if file.tell() < start + length:
            raise ConnectionError("the connection broke")
        file.truncate()


def _announce(remote: Sequence[Archive], root: Path, hint: str) -> None:
    sizes = [archive.megabytes * 1e6 for archive in remote]
    size = f" ({console.size(sum(sizes))})" if all(sizes) else ""
    console.say(
        f"Fetching {console.listing(archive.name for archive in remote)}{size} into {root}. "
        "BOXWRIGHT_DATASETS moves that folder."
    )
    if hint and not torch.cuda.is_available():
        console.notice(f"with no GPU this dataset takes weeks to train on: {hint} is the one to try.")
    fetched = sum(file.stat().st_size for file in root.glob("*.part"))
    # Each archive is removed once it is unpacked, so only the largest exists twice.
    _need_space(root, int(sum(sizes) + max(sizes)) - fetched)


def _need_space(folder: Path, byte_count: int) -> None:
    if byte_count > (free := shutil.disk_usage(folder).free):
        raise Failure(
            f"{folder}: {console.size(byte_count)} are needed and {console.size(free)} are free. Make room, "
            "or set BOXWRIGHT_DATASETS."
        )


def _verify(file: Path, sha256: str) -> None:
    if sha256 and files.sha256(file) != sha256.lower():
        raise InputError("its sha256 is not the one in the dataset's yaml", "Delete it, and run again.", file)


def _staging(root: Path, archive: Archive) -> Path:
    return root / f".unpacking-{archive.name}"


def _unpack(archive: Archive, root: Path) -> None:
    file, staging = root / archive.name, _staging(root, archive)
    try:
        with blame(file), zipfile.ZipFile(file) as zipped:
            members = zipped.infolist()
            total = sum(member.file_size for member in members)
            if total > max(MAX_EXPANSION * file.stat().st_size, _ALWAYS_UNPACKED_BYTES):
                raise InputError(
                    f"it unpacks to {console.size(total)}, over {MAX_EXPANSION} times its size",
                    "If you trust it, unpack it yourself.",
                )
            for member in members:
                _require_inside(member.filename, "its member")
            _need_space(root, total)
            with console.progress(f"Unpacking {file.name}", total, unit="B", unit_scale=True) as bar:
                for member in members:
                    zipped.extract(member, staging)
                    bar.update(member.file_size)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise InputError(f"not a whole zip file: {error}", "Delete it, and run again.", file) from None
    # An archive often wraps everything in a folder of the dataset's own name.
    is_wrapped = paths.contents(staging).folders == [root.name]
    _merge(staging / root.name if is_wrapped else staging, root / archive.into)
    shutil.rmtree(staging)


def _require_inside(name: str, what: str) -> None:
    path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
    if path.anchor or ".." in path.parts:
        raise InputError(
            f"{what} '{name}' leads outside the dataset's folder", "Get the dataset from a source that you trust."
        )


def _merge(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for item in list(source.iterdir()):
        if item.is_dir() and (target / item.name).exists():
            _merge(item, target / item.name)
        else:
            item.replace(target / item.name)
