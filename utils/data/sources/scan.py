"""Reading every image's header and labels, in parallel, and putting the boxes in order."""

import math
import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from boxwright.utils import images
from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import voc, yolo
from boxwright.utils.data.sources.record import UNUSABLE, Box, Entry, Finding, Kept, Record
from boxwright.utils.errors import Failure, InputError, suggest
from boxwright.utils.images import Size
from boxwright.utils.system import hardware, processes
from boxwright.utils.system.overlap import chunked, overlapped

PROCESSES_FROM = 5000  # fewer images are read before a process pool would have started
_MAX_PROCESSES = 16


def records(items: Iterable[Entry | Finding], count: int, names: Sequence[str] | None) -> Iterator[Record | Finding]:
    """The record of each entry, in order, with a bounded number in flight. Findings pass through."""
    chunks = chunked(items)
    if count < PROCESSES_FROM or multiprocessing.current_process().daemon:
        for chunk in chunks:
            yield from _read_chunk(chunk, names)
        return
    workers = min(hardware.cpu_count(), _MAX_PROCESSES)
    try:
        with ProcessPoolExecutor(workers, initializer=processes.become_child) as pool:
            pool.submit(int)  # forks them now: later, they would each keep a copy of the listing's pages
            pending: deque[Future[list[Record | Finding]]] = deque()
            for chunk in chunks:
                pending.append(pool.submit(_read_chunk, chunk, names))
                if len(pending) > 2 * workers:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()
    except BrokenProcessPool:
        raise Failure("a process that scans the dataset died. Check the machine's memory, and run again.") from None


def _read_chunk(chunk: list[Entry | Finding], names: Sequence[str] | None) -> list[Record | Finding]:
    known = None if names is None else frozenset(names)
    return overlapped(lambda item: _read(item, names, known) if isinstance(item, Entry) else item, chunk)


def _read(entry: Entry, names: Sequence[str] | None, known: frozenset[str] | None) -> Record:
    record = Record(entry if entry.boxes is None else entry._replace(boxes=None))
    try:
        header = images.inspect(entry.image)
    except InputError as error:
        record.findings.append(Finding.of(UNUSABLE, error))
        return record
    record.size, record.digest = header.size, header.digest
    if header.black:
        record.findings.append(Finding("black", entry.image))
    if not entry.label:
        record.findings.append(Finding("no_label", entry.image))
        return record
    try:
        if paths.suffix(entry.label) == ".txt":
            boxes = yolo.read(record, names)
        elif paths.suffix(entry.label) == ".json" and entry.boxes is None:
            raise InputError(
                "a JSON file for each image (LabelMe, CreateML) is not read", "Export as YOLO, COCO or VOC."
            )
        else:
            boxes, stated = voc.read(record) if entry.boxes is None else (entry.boxes, entry.stated_size)
            _check_pixel_boxes(record, boxes, stated, known)
    except InputError as error:
        record.refuse(error)
        return record
    if not boxes and entry.boxes is None and record.usable:
        record.note("empty_label")
    record.boxes = _cleaned(record, boxes)
    return record


def _check_pixel_boxes(record: Record, boxes: list[Box], stated: Size, known: frozenset[str] | None) -> None:
    image = os.path.basename(record.entry.image)
    if all(stated) and stated != record.size:
        kind = "turned" if stated[::-1] == record.size else "size_mismatch"
        sizes = f"it is {record.size[0]} x {record.size[1]}, and {record.entry.label} says {stated[0]} x {stated[1]}"
        record.findings.append(Finding(kind, record.entry.image, 0, sizes))
    if boxes and all(0 < box.x2 - box.x1 <= 1 and box.x2 <= 1.5 and box.y2 <= 1.5 for box in boxes):
        raise InputError(
            f"the boxes of {image} run from 0 to 1",
            "This format counts in pixels: multiply by the image's size.",
            line=boxes[0].line,
        )
    for box in boxes:
        if known is not None and box.name not in known:
            remedy = f"Add it to the names, or correct it. {suggest(box.name, sorted(known))}"
            record.refuse(
                InputError(f"the class '{box.name}' of {image} is not among the dataset's names", remedy), box.line
            )


def _cleaned(record: Record, boxes: list[Box]) -> list[Kept]:
    """Clip boxes, and drop the empty and the repeated. Hundredths of a pixel make all formats agree."""
    width, height = record.size
    image = os.path.basename(record.entry.image) if record.entry.id else ""
    kept: dict[tuple[object, ...], Kept] = {}
    for name, x1, y1, x2, y2, flag, area, line in boxes:
        if x1 > x2 or y1 > y2:
            (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
            record.note("reversed", line, image)
        outside = x1 < -0.01 or y1 < -0.01 or x2 > width + 0.01 or y2 > height + 0.01
        if outside:
            x1, y1, x2, y2 = (
                min(max(value, 0), side) for value, side in zip((x1, y1, x2, y2), record.size * 2, strict=True)
            )
        x1, y1, x2, y2 = round(x1 * 100) / 100, round(y1 * 100) / 100, round(x2 * 100) / 100, round(y2 * 100) / 100
        if x2 <= x1 or y2 <= y1:
            record.note("no_area", line, image)
        elif (key := (name, x1, y1, x2, y2, flag)) in kept:
            record.note("repeated", line, image)
        else:
            kept[key] = (*key, (x2 - x1) * (y2 - y1) if math.isnan(area) else area)
            if outside:
                record.note("clipped", line, image)
    return list(kept.values())
