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
from boxwright.utils.media.names import output_stems, safe_names
from boxwright.utils.system import console, text

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".ts", ".asf", ".gif"}
)
_LIST_SUFFIXES = (".txt", ".streams")
_ADDRESS = re.compile(r"[a-z][a-z0-9]+://", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    kind: Literal["image", "video", "stream"]
    location: str  # a path, an address or a webcam's number
    stem: str  # of its outputs, unique among the sources

    @property
    def title(self) -> str:
        """The location as it may be shown."""
        return _without_secrets(self.location) if self.kind == "stream" else self.location


def find_sources(source: str, skip: Path) -> list[Source]:
    """Every source, once. `skip` is where results go, which a search of a folder above it leaves out."""
    found = list(dict.fromkeys(_expand(source, [Path.cwd()], os.path.abspath(skip.expanduser()))))
    streams = [location for location in found if _is_stream(location)]
    videos = {location for location in found if paths.suffix(location) in VIDEO_SUFFIXES} - set(streams)
    stills = {location for location in found if paths.suffix(location) in images.SUFFIXES} - set(streams)
    if unsupported := [path for path in found if paths.suffix(path) in images.UNSUPPORTED_SUFFIXES - VIDEO_SUFFIXES]:
        console.warn(
            f"{console.count(len(unsupported), 'image')} cannot be read in this format: "
            f"{console.listing(unsupported, 3)}."
        )
    files = [location for location in found if location in stills or location in videos]
    if not files and not streams:
        raise InputError("no image or video is there", "Give JPEG, PNG, BMP, TIFF or WebP images, or a video.", source)
    stems = output_stems(files, videos)
    titles = [
        f"webcam{stream}" if stream.isdecimal() else f"stream_{_without_secrets(stream).partition('://')[2]}"
        for stream in streams
    ]
    sources = [Source("video" if file in videos else "image", file, stems[file]) for file in files]
    return sources + [Source("stream", stream, stem) for stream, stem in zip(streams, safe_names(titles), strict=True)]


def _expand(written: str, roots: list[Path], skip: str, in_list: bool = False) -> Iterator[str]:
    candidates = (
        os.path.join(root, os.path.expanduser(form)) for root in roots for form in (written, written.replace("\\", "/"))
    )
    path = next((os.path.abspath(candidate) for candidate in candidates if os.path.exists(candidate)), "")
    if not path and _is_stream(written):
        yield written
    elif os.path.isdir(path):
        for folder, names in paths.walk(path):
            if not Path(folder).is_relative_to(skip) or Path(path).is_relative_to(skip):
                yield from (os.path.join(folder, name) for name in names)
    elif path and paths.suffix(path) in _LIST_SUFFIXES and not in_list:
        for number, line in text.read_lines(path):
            with blame(path, number):
                yield from (
                    ()
                    if line.startswith("#")
                    else _expand(line.strip("\"'"), [Path(path).parent, *roots], skip, in_list=True)
                )
    elif path:
        yield path
    elif matches := glob.glob(os.path.join(glob.escape(str(roots[0])), os.path.expanduser(written)), recursive=True):
        yield from (os.path.abspath(match) for match in sorted(matches) if os.path.isfile(match))
    else:
        raise InputError(f"the source '{written}' does not exist and matches no file", "Check the path.")


def _is_stream(location: str) -> bool:
    return location.isdecimal() or _ADDRESS.match(location) is not None


def _without_secrets(address: str) -> str:
    """Passwords stand before the host, in the query, or for some cameras in the path."""
    return re.sub(r"(?i)(pass(word|wd)?|pwd|token)=[^&/]*", "", re.sub(r"(?<=://).*@", "", address).partition("?")[0])
