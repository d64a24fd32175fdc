"""The index of a split: a few flat arrays, memory-mapped from the cache. Nothing after it knows the format."""

import hashlib
import json
import os
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.boxes import Array
from boxwright.utils.data import cache
from boxwright.utils.data.sources import listing, scan
from boxwright.utils.data.sources.formats import coco
from boxwright.utils.data.sources.record import MAX_CLASSES, Entry, Finding, Record
from boxwright.utils.errors import InputError
from boxwright.utils.system import console

FORMAT = 1


class Index:
    """Image i has the boxes `box_starts[i]:box_starts[i + 1]`, whose classes count within this index's own `names`."""

    def __init__(self, file: Path) -> None:
        self.file = file
        meta, self._arrays = cache.map_arrays(file)
        self.names: list[str] = meta["names"]
        self.categories: dict[str, Any] = meta["categories"]  # COCO's id of each name, in the file's order
        self.fingerprint: str = meta["fingerprint"]
        self.finding_counts: dict[str, int] = meta["finding_counts"]
        self.first_findings = {kind: Finding(*finding) for kind, finding in meta["first_findings"].items()}
        self.label_suffixes: list[str] = meta["label_suffixes"]
        self._folders: list[str] = meta["folders"]
        self.sizes = self._arrays["sizes"].reshape(-1, 2)
        self.digests = self._arrays["digests"]
        self.name_hashes = self._arrays["name_hashes"]
        self.box_starts = self._arrays["box_starts"]
        self.boxes = self._arrays["boxes"].reshape(-1, 4)
        self.classes = self._arrays["classes"]
        self.flags = self._arrays["flags"]
        self.areas = self._arrays["areas"]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """A spawned worker maps the file again, instead of getting a copy."""
        return Index, (self.file,)

    def __len__(self) -> int:
        return len(self.sizes)

    def path(self, image: int) -> str:
        return os.path.join(self._folders[self._arrays["folders"][image]], os.fsdecode(self._text(image)[0]))

    def image_id(self, image: int) -> int | str:
        """The dataset's own id of an image, else its file's stem, as a number if it is one."""
        name, identifier = self._text(image)
        stem = os.path.splitext(os.fsdecode(name))[0]
        return json.loads(identifier) if identifier else int(stem) if stem.isdecimal() else stem

    def findings(self) -> Iterator[Finding]:
        lines = self._arrays["findings"]
        pending = b""
        for start in range(0, len(lines), 1 << 20):
            *whole, pending = (pending + lines[start : start + (1 << 20)].tobytes()).split(b"\n")
            yield from (Finding(*json.loads(line)) for line in whole)

    def _text(self, image: int) -> list[bytes]:
        start, end = self._arrays["text_starts"][image : image + 2]
        return bytes(self._arrays["text"][start:end]).split(b"/", 1)


def load_index(
    title: str, sources: Sequence[Path], roots: Sequence[Path], names: Sequence[str] | None, trust: bool
) -> Index:
    """The index of a split, scanned unless the cache has one for exactly these files. `trust` takes the last one."""
    folder, identity = cache.folder() / "index", cache.key(FORMAT, sources, names)
    earlier = sorted(folder.glob(f"{identity}-*.bin"), key=os.path.getmtime)
    if trust and earlier and cache.holds_arrays(earlier[-1]):
        return Index(cache.obtain(earlier[-1], cache.holds_arrays, lambda: None))

    count = 0

    def files() -> Iterator[str]:
        nonlocal count
        yield from (str(source) for source in sources if source.is_file())
        with console.progress(f"Listing {title}", None, unit=" images", delay=1) as bar:
            for item in listing.entries(sources, roots):
                count += 1
                bar.update()
                yield from (item.image, item.label) if isinstance(item, Entry) else (str(item),)

    def build() -> None:
        builder = _Builder()
        if count >= scan.PROCESSES_FROM:
            console.say(f"Scanning the {count:,} images of {title}. Later runs use the cached index.")
        with console.progress(f"Scanning {title}", count, unit=" images") as bar:
            for item in scan.records(listing.entries(sources, roots), count, names):
                builder.add(item)
                bar.update()
        builder.write(file, [coco.Annotations(s) for s in sources if listing.format_name(s) == "COCO JSON"])

    file = folder / f"{identity}-{cache.stamp(files())}.bin"
    return Index(cache.obtain(file, cache.holds_arrays, build))


class _Builder:
    """Appends records to columns, and keeps no Python object for any of them."""

    def __init__(self) -> None:
        self.columns: dict[str, array[Any]] = {
            "folders": array("I"),
            "text": array("B"),  # "<file name>/<id>"
            "text_starts": array("q", [0]),
            "sizes": array("i"),
            "digests": array("Q"),
            "name_hashes": array("I"),
            "box_starts": array("q", [0]),
            "boxes": array("f"),
            "classes": array("h"),
            "flags": array("B"),
            "areas": array("f"),
            "findings": array("B"),  # lines of JSON
        }
        self.folders: dict[str, int] = {}
        self.names: dict[str, int] = {}
        self.label_suffixes: set[str] = set()
        self.finding_counts: Counter[str] = Counter()
        self.first_findings: dict[str, Finding] = {}

    def add(self, item: Record | Finding) -> None:
        for finding in item.findings if isinstance(item, Record) else [item]:
            self.finding_counts[finding.kind] += 1
            self.first_findings.setdefault(finding.kind, finding)
            self.columns["findings"].frombytes(json.dumps(finding).encode() + b"\n")
        if isinstance(item, Record) and item.usable:
            self._add_image(item)

    def _add_image(self, record: Record) -> None:
        columns = self.columns
        folder, name = os.path.split(record.entry.image)
        columns["folders"].append(self.folders.setdefault(folder, len(self.folders)))
        columns["text"].frombytes(os.fsencode(name) + b"/" + record.entry.id.encode())
        columns["text_starts"].append(len(columns["text"]))
        columns["sizes"].extend(record.size)
        columns["digests"].append(record.digest)
        columns["name_hashes"].frombytes(hashlib.blake2b(os.fsencode(name), digest_size=4).digest())
        self.label_suffixes.add(record.entry.label.rpartition(".")[2].lower())
        for name, *corners, flag, area in record.boxes:
            if (number := self.names.setdefault(name, len(self.names))) >= MAX_CLASSES:
                raise InputError(f"more than the limit of {MAX_CLASSES:,} classes", "Merge some.", record.entry.label)
            columns["boxes"].extend(corners)
            columns["classes"].append(number)
            columns["flags"].append(flag)
            columns["areas"].append(area)
        columns["box_starts"].append(len(columns["classes"]))

    def write(self, file: Path, coco_files: list[coco.Annotations]) -> None:
        arrays: dict[str, Array] = {
            name: np.frombuffer(column, column.typecode) for name, column in self.columns.items()
        }
        digest = hashlib.blake2b(ascii(list(self.names)).encode(), digest_size=10)
        for name in ("name_hashes", "digests", "box_starts", "boxes", "classes", "flags"):
            digest.update(arrays[name].data)
        categories = [category for annotations in coco_files for category in annotations.categories]
        meta = {
            "names": list(self.names),
            "categories": {category["name"]: category["id"] for category in categories if not category["is_parent"]},
            "fingerprint": digest.hexdigest(),
            "finding_counts": self.finding_counts,
            "first_findings": self.first_findings,
            "label_suffixes": sorted(self.label_suffixes - {""}),
            "folders": list(self.folders),
        }
        cache.write_arrays(file, meta, arrays)
