"""Where files are found and put, and how they are written so that a crash never leaves half of one."""

import hashlib
import importlib.metadata
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import filelock
import yaml

from boxwright.utils.errors import Failure, InputError, suggest
from boxwright.utils.system import console

PACKAGE = Path(__file__).resolve().parents[2]


def version() -> str:
    try:
        return importlib.metadata.version("boxwright")
    except importlib.metadata.PackageNotFoundError:
        return "source"


def find(name: str, folder: str) -> Path:
    """The user's file if it exists, else the one of that name in a folder of the package."""
    path = Path(name).expanduser()
    packaged = PACKAGE / folder / path.name
    if path.exists():
        return path
    if may_be_packaged(name) and packaged.is_file():
        return packaged
    names = sorted(file.name for file in (PACKAGE / folder).glob("*.yaml"))
    raise InputError("no such file", f"Check the path, or name a packaged one. {suggest(path.name, names)}", name)


def may_be_packaged(name: str) -> bool:
    """Whether this is a bare name or YOLOv5's path to one. A mistyped path must not fall back on a packaged file."""
    return Path(name).parent.as_posix() in {".", "data", "data/hyps", "hyps", "models", "models/hub"}


@contextmanager
def atomic(path: Path, sync: bool = True) -> Iterator[IO[bytes]]:
    """Write a file under a temporary name, sync it and rename it: `path` is always the old whole or the new whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:100]}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise Failure(f"{path}: cannot be written: {error.strerror}. Make room or fix its permissions.") from None
    finally:
        temporary.unlink(missing_ok=True)


def sweep(folder: Path, name: str = "*") -> None:
    """Remove what killed writers left behind. Only the holder of the files' lock may do so."""
    for temporary in folder.glob(f".{name}.[0-9]*.tmp"):
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str, sync: bool = True) -> None:
    with atomic(path, sync) as file:
        file.write(text.encode(errors="surrogateescape"))


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_yaml(path: Path, content: object, comment: str = "") -> None:
    header = "".join(f"# {line}\n" for line in comment.splitlines())
    write_text(path, header + yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def sha256(path: str | Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def output_folder(project: str, name: str, exist_ok: bool) -> Path:
    """Create project/name, or the first free one of name2, name3... Two commands never get the same new folder."""
    first = Path(project, name).expanduser()
    first.parent.mkdir(parents=True, exist_ok=True)
    folder = first
    for next_number in itertools.count(2):
        with suppress(FileExistsError):
            folder.mkdir(exist_ok=exist_ok)
            break
        folder = Path(f"{first}{next_number}")
    return folder


def lock(path: Path) -> filelock.BaseFileLock:
    """A lock that the kernel holds, so that it ends with its process. A mere lock file would outlive SIGKILL."""
    return filelock.FileLock(path, fallback_to_soft=False, thread_local=False)


def try_lock(held: filelock.BaseFileLock) -> bool:
    """Whether a lock is ours now. Where the filesystem has none, this command is the only one."""
    try:
        held.acquire(timeout=0)
    except TimeoutError:
        return False
    except (OSError, NotImplementedError):
        pass
    return True


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold a lock, or raise TimeoutError. Where the filesystem has no locks, warn and go on."""
    held = lock(path)
    try:
        held.acquire(timeout)
    except TimeoutError:
        raise
    except (OSError, NotImplementedError):
        console.warn(f"{path.parent} cannot be locked. See to it that no other command writes there.")
    try:
        yield
    finally:
        held.release()


def check_format(found: object, newest: int) -> None:
    """Refuse a stored file that only a later release can read."""
    readable = [str(number) for number in range(1, newest + 1)]
    if str(found) not in readable:
        raise InputError(f"its format is {found}, and this release reads up to {newest}", "Upgrade Boxwright.")
