"""CSV and label files."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.boxes import Detections, to_centres
from boxwright.utils.errors import Failure
from boxwright.utils.images import Size
from boxwright.utils.system import console, files


class Rows:
    def __init__(self, stream: io.TextIOBase) -> None:
        self._writer = csv.writer(stream, lineterminator="\n")

    def add(self, row: Iterable[Any]) -> None:
        self._writer.writerow(map(_cell, row))


@contextmanager
def open_csv(path: Path, header: Sequence[str]) -> Iterator[Rows]:
    with files.atomic(path) as file:
        stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        try:
            (rows := Rows(stream)).add(header)
            yield rows
        finally:
            stream.detach()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    with open_csv(path, header) as table:
        for row in rows:
            table.add(row)


def refresh_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a table that will be written whole again. On Windows, Excel holds a file that it shows."""
    try:
        write_csv(path, header, rows)
    except Failure as failure:
        if not isinstance(failure.__context__, PermissionError):
            raise
        console.warn(f"{path} is held by another program, and is left as it is for now.")


def write_labels(path: Path, detections: Detections, size: Size, confidences: bool, corners: bool = False) -> None:
    """A YOLO label file, which is empty where nothing was found."""
    columns = [(detections.boxes if corners else to_centres(detections.boxes)) / (size * 2)]
    values = np.column_stack([*columns, detections.scores] if confidences else columns).tolist()
    rows = (
        f"{number} {' '.join(f'{value:.6f}' for value in row)}\n"
        for number, row in zip(detections.classes, values, strict=True)
    )
    files.write_text(path, "".join(rows), sync=False)


def write_class_names(folder: Path, names: Sequence[str]) -> None:
    files.write_text(folder / "classes.txt", "".join(" ".join(name.splitlines()) + "\n" for name in names))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run this as a formula.
        return "'" + value if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return ("" if np.isnan(value) else f"{value:.6g}") if isinstance(value, float | np.floating) else value
