"""What --source names: images, videos and streams."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from boxwright.utils import images
from boxwright.utils.data.sources import paths
from boxwright.utils.errors import InputError, blame
from boxwright.utils.media.names import output_names, relative_paths, safe_name
from boxwright.utils.system import console, text

Kind = Literal["image", "video", "stream"]

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".ts", ".asf", ".gif"}
)
_LIST_SUFFIXES = (".txt", ".streams")
_ADDRESS = re.compile(r"[a-z][a-z0-9]+://", re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r"(?<=://).*@")
_SECRET_IN_PATH = re.compile(r"(pass(word|wd)?|pwd|token)=[^&/]*", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    kind: Kind
    location: str  # a path, an address or a webcam's number
    stem: str  # of its label files and crops, unique among the sources
    picture: str  # the name of its drawn image or video, likewise

    @property
    def title(self) -> str:
        """The location as it may be shown."""
        return _without_secrets(self.location) if self.kind == "stream" else self.location

    @property
    def is_still(self) -> bool:
        """Whether it is one image, in a file or at an address."""
        return _is_still(self.title)

    @property
    def is_live(self) -> bool:
        """Whether it is a camera, as far as its address tells."""
        return self.kind == "stream" and not self.is_still and paths.suffix(self.title) not in VIDEO_SUFFIXES


def names_one_image_file(written: str) -> bool:
    """Whether this is a file that can only be meant as an image, whatever its suffix."""
    path = os.path.expanduser(written)
    is_file = os.path.exists(path) and not os.path.isdir(path)
    return is_file and paths.suffix(path) not in (*VIDEO_SUFFIXES, *_LIST_SUFFIXES)


def find_sources(source: str, skip: Path) -> list[Source]:
    """Every source, once. `skip` is where results go, which a search of a folder above it leaves out."""
    locations = dict.fromkeys(_expand(source, [Path.cwd()], os.path.abspath(skip.expanduser())))
    streams, files, unsupported = [], [], []
    for location in locations:
        suffix = paths.suffix(location)
        if _is_stream(location):
            streams.append(location)
        elif suffix in images.SUFFIXES or suffix in VIDEO_SUFFIXES:
            files.append(location)
        elif suffix in images.UNSUPPORTED_SUFFIXES:
            unsupported.append(location)
    if unsupported:
        count = console.count(len(unsupported), "image")
        console.warn(f"{count} cannot be read in this format: {console.listing(unsupported, 3)}.")
    if not files and not streams:
        raise InputError("no image or video is there", "Give JPEG, PNG, BMP, TIFF or WebP images, or a video.", source)
    return _named_sources(files, streams)


def _named_sources(files: list[str], streams: list[str]) -> list[Source]:
    locations = files + streams
    file_names = relative_paths(files) + [_stream_file_name(stream) for stream in streams]
    videos = {position for position, name in enumerate(file_names) if not _is_still(name)}
    sources = []
    for position, name in enumerate(output_names(file_names, videos)):
        is_video = position in videos
        kind: Kind = "stream" if position >= len(files) else "video" if is_video else "image"
        picture = f"{name.stem}.mp4" if is_video else name.file
        sources.append(Source(kind, locations[position], name.stem, picture))
    return sources


def _stream_file_name(stream: str) -> str:
    """A name with a suffix, as if the stream were a file."""
    if stream.isdecimal():
        return f"webcam{stream}.mp4"
    _scheme, _, place = _without_secrets(stream).partition("://")
    name = safe_name(f"stream_{place}")
    if not _is_still(place):
        return f"{name}.mp4"
    return name if _is_still(name) else name + paths.suffix(place)


def _is_still(name: str) -> bool:
    return paths.suffix(name) in images.SUFFIXES


def _expand(written: str, roots: list[Path], skip: str, in_list: bool = False) -> Iterator[str]:
    """The files and streams that one path, glob or address stands for."""
    path = _existing_path(written, roots)
    if path is None and _is_stream(written):
        yield written
    elif path is None:
        yield from _glob(written, roots[0])
    elif os.path.isdir(path):
        yield from _files_below(path, skip)
    elif paths.suffix(path) in _LIST_SUFFIXES and not in_list:
        yield from _listed_in(path, roots, skip)
    else:
        yield path


def _existing_path(written: str, roots: list[Path]) -> str | None:
    for root in roots:
        for spelling in (written, written.replace("\\", "/")):
            path = os.path.join(root, os.path.expanduser(spelling))
            if os.path.exists(path):
                return os.path.abspath(path)
    return None


def _glob(pattern: str, root: Path) -> list[str]:
    matches = glob.glob(os.path.join(glob.escape(str(root)), os.path.expanduser(pattern)), recursive=True)
    if not matches:
        raise InputError(f"the source '{pattern}' does not exist and matches no file", "Check the path.")
    return [os.path.abspath(match) for match in sorted(matches) if os.path.isfile(match)]


def _files_below(top: str, skip: str) -> Iterator[str]:
    wants_results = Path(top).is_relative_to(skip)
    for folder, names in paths.walk(top):
        if wants_results or not Path(folder).is_relative_to(skip):
            yield from (os.path.join(folder, name) for name in names)


def _listed_in(list_file: str, roots: list[Path], skip: str) -> Iterator[str]:
    roots = [Path(list_file).parent, *roots]
    for number, line in text.read_lines(list_file):
        if not line.startswith("#"):
            with blame(list_file, number):
                yield from _expand(line.strip("\"'"), roots, skip, in_list=True)


def _is_stream(location: str) -> bool:
    return location.isdecimal() or _ADDRESS.match(location) is not None


def _without_secrets(address: str) -> str:
    """Passwords stand before the host, in the query, or for some cameras in the path."""
    without_user = _USER_AND_PASSWORD.sub("", address)
    without_query, _, _ = without_user.partition("?")
    return _SECRET_IN_PATH.sub("", without_query)
