"""Label files that are not found by their image's name, and that name the image or hold it themselves."""

import os
from collections.abc import Iterator
from pathlib import Path

from boxwright.utils.data import cache
from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import table
from boxwright.utils.data.sources.record import BAD_LABEL, Entry, Finding
from boxwright.utils.errors import InputError, blame
from boxwright.utils.system import files, text


def label_files(source: Path) -> list[str]:
    """The files under a folder that may be of a format which names its image."""
    suffixes = table.image_naming_suffixes()
    return [
        os.path.join(folder, name)
        for folder, names in paths.walk(str(source))
        for name in names
        if name.lower().endswith(suffixes)
    ]


def completed(items: list[Entry | Finding], labels: list[str], only_listed: bool = False) -> Iterator[Entry | Finding]:
    """A folder's listing, in which each label file that no image has claimed goes to the image that it names.

    That image is added to the listing, unless `only_listed`.
    """
    entries = [item for item in items if isinstance(item, Entry)]
    claimed = {entry.label for entry in entries}
    listed = {_name(entry.image): entry.image for entry in entries}
    strays: dict[str, str] = {}  # by their image
    for label in labels:
        try:
            if label not in claimed and (image := _image_of(label, listed)):
                strays.setdefault(image, label)
        except InputError as error:
            yield Finding.of(BAD_LABEL, error)

    for entry in entries:
        stray = strays.pop(entry.image, "")
        claimed.add(entry.label or stray)
        yield entry._replace(label=entry.label or stray)
    if not only_listed:
        claimed.update(strays.values())
        yield from (Entry(image, label) for image, label in strays.items())
    yield from (item for item in items if isinstance(item, Finding) and item.file not in claimed)


def _image_of(label: str, listed: dict[str, str]) -> str | None:
    """The file at the path that is written, else a listed one of that name, else the embedded one, unpacked."""
    with blame(label):
        named = table.named_image(label)
    if named is None or not paths.can_be_path(named.path):
        return None
    as_written = paths.absolute(Path(label).parent / named.path.replace("\\", "/"))
    if os.path.isfile(as_written):
        return str(as_written)
    if _name(named.path) in listed:
        return listed[_name(named.path)]
    return _unpacked(label, named.path, named.content) if named.content else None


def _unpacked(label: str, written: str, content: bytes) -> str:
    """An embedded image as a file in the cache, since the user's folder is never written to."""
    suffix = paths.suffix(written) if paths.is_image(written) else ".jpg"
    path = cache.folder() / "embedded" / cache.key(os.path.dirname(label)) / (Path(label).stem + suffix)
    if not path.exists() or path.read_bytes() != content:
        with files.atomic(path, sync=False) as file:
            file.write(content)
    return str(path)


def _name(path: str) -> str:
    return text.normal(path.replace("\\", "/").rpartition("/")[2])
