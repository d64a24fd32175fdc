"""One CSV with a row for each box, in the columns of the TensorFlow tutorials, Open Images or RetinaNet."""

import csv
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import shapes
from boxwright.utils.data.sources.formats.kinds import WholeSplitFormat
from boxwright.utils.data.sources.record import BAD_LABEL, CROWD, LARGEST_SHARE, REGULAR, Box, Entry, Finding
from boxwright.utils.errors import InputError
from boxwright.utils.images import Size
from boxwright.utils.system import text

# The headers of each column, best first, in lower case and with only their letters and digits.
_HEADERS = {
    "image": ("filename", "imagepath", "filepath", "imagename", "image", "file", "path", "imageid"),
    "class": ("classname", "class", "label", "labelname", "category", "name"),
    "x1": ("xmin", "x1"),
    "y1": ("ymin", "y1"),
    "x2": ("xmax", "x2"),
    "y2": ("ymax", "y2"),
    "width": ("width", "imagewidth"),
    "height": ("height", "imageheight"),
    "crowd": ("isgroupof", "iscrowd"),
    "subset": ("split", "subset"),
}
_CORNERS = ("x1", "y1", "x2", "y2")
_USUAL_HEADERS = {"image": "filename", "class": "class", "x1": "xmin", "y1": "ymin", "x2": "xmax", "y2": "ymax"}
_RETINANET_COLUMNS = ("image", *_CORNERS, "class")  # its files have no header
_RETINANET_ROW = r"[^,\n]+\.(?:jpe?g|png|bmp|tiff?|webp)(?:,[-\d.]*){4},[^,\n]*$"
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 10
_MAY_BE_THOUSANDS = re.compile(r"[1-9][.,]\d{3}([.,]\d+)?")
_OPEN_IMAGES_ID = re.compile(r"/[mg]/\w+")
_DESCRIPTIONS = re.compile(r"(?i)(.*class.descriptions?.*|classes)\.csv")
_COLUMNS = "Name the columns filename, class, xmin, ymin, xmax and ymax."

Row = dict[str, str]  # by the keys of _HEADERS


class _Layout(NamedTuple):
    delimiter: str
    positions: dict[str, int]  # of the columns that are read
    header_line: int = 0
    column_count: int = len(_RETINANET_COLUMNS)


@dataclass
class _Image:
    """What the rows of one image say."""

    boxes: list[Box] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    size: Size = (0, 0)


class _Marks:
    """`1,200` and `1.200` may be a thousand and more. A mark is decimal if some other corner shows it to be."""

    def __init__(self) -> None:
        self._decimal: set[str] = set()
        self._doubtful: dict[str, tuple[str, int]] = {}  # the first such cell of each mark, and its line

    def add(self, row: Row, line: int) -> None:
        for mark in {".", ","} - self._decimal:
            for cell in (row[key] for key in _CORNERS if mark in row[key]):
                if _MAY_BE_THOUSANDS.fullmatch(cell):
                    self._doubtful.setdefault(mark, (cell, line))
                else:
                    self._decimal.add(mark)

    def refuse_thousands(self) -> None:
        for mark, (cell, line) in self._doubtful.items():
            if mark not in self._decimal:
                cause = f"'{cell}' seems to have a thousands separator"
                raise InputError(cause, f"Save the numbers without it, as {cell.replace(mark, '')}.", line=line)


def read(path: Path) -> Iterator[Entry | Finding]:
    images: dict[tuple[str, str], _Image] = defaultdict(_Image)  # by subset and name
    marks = _Marks()
    for line, row in _rows(path):
        marks.add(row, line)
        if not row["image"]:
            raise InputError("this row names no image", "Complete or remove it.", line=line)
        image = images[row.get("subset", ""), row["image"]]
        if not any(row[key] for key in ("class", *_CORNERS)):
            continue  # a background
        if box := _box(row, line):
            image.boxes.append(box)
            image.size = _image_size(row, box)
        else:
            fault = f"a row of {row['image']} needs a class and four numbers. Complete or remove it."
            image.faults.append(Finding(BAD_LABEL, str(path), line, fault))

    all_boxes = [box for image in images.values() for box in image.boxes]
    in_shares = all(max(box.x1, box.y1, box.x2, box.y2) <= LARGEST_SHARE for box in all_boxes)
    if not in_shares:
        marks.refuse_thousands()
    names: dict[str, str] = {}
    if any(_OPEN_IMAGES_ID.fullmatch(box.name) for box in all_boxes) and (descriptions := _descriptions_near(path)):
        names = _described_names(descriptions)
        yield Finding("described", str(descriptions))  # which also makes the index depend on that file
    for (subset, name), image in sorted(images.items()):
        boxes = [box._replace(name=names[box.name]) if box.name in names else box for box in image.boxes]
        faults = tuple(image.faults)
        yield Entry(name, boxes=boxes, stated_size=image.size, subset=subset, in_shares=in_shares, findings=faults)


def _rows(path: Path) -> Iterator[tuple[int, Row]]:
    """Each row that is not empty, with its line."""
    layout = _layout(path)
    current_line = 0

    def lines() -> Iterator[str]:
        nonlocal current_line
        for current_line, line in text.read_lines(path):
            if current_line > layout.header_line:
                yield line + "\n"

    try:
        for cells in csv.reader(lines(), delimiter=layout.delimiter, skipinitialspace=True):
            if any(cells[layout.column_count :]):
                remedy = f"Put quotes around a cell that holds '{layout.delimiter}'."
                raise InputError(f"this row has more than {layout.column_count} cells", remedy, line=current_line)
            cells += [""] * layout.column_count
            if any(cells):
                yield current_line, {key: cells[position].strip() for key, position in layout.positions.items()}
    except csv.Error as error:
        raise InputError(f"not valid CSV: {error}", "Check its quotes.", line=current_line) from None


def _layout(path: Path) -> _Layout:
    """The header is the first line that names the corners. A spreadsheet may have put a title above it."""
    first_lines = list(itertools.islice(text.read_lines(path), _MOST_TITLE_LINES))
    if first_lines and re.match(_RETINANET_ROW, first_lines[0][1], re.IGNORECASE):
        return _Layout(",", {key: position for position, key in enumerate(_RETINANET_COLUMNS)})
    for (number, line), delimiter in itertools.product(first_lines, _DELIMITERS):
        headers = [re.sub(r"[\W_]", "", cell.lower()) for cell in line.split(delimiter)]
        positions = {}
        for key, known in _HEADERS.items():
            if header := next((header for header in known if header in headers), None):
                positions[key] = headers.index(header)
        if "x1" not in positions:
            continue
        if lacking := [header for key, header in _USUAL_HEADERS.items() if key not in positions]:
            raise InputError(f"it has no column for: {', '.join(lacking)}", _COLUMNS, line=number)
        if repeated := [headers[at] for at in positions.values() if headers.count(headers[at]) > 1]:
            raise InputError(f"it has two columns '{repeated[0]}'", "Keep one of them.", line=number)
        return _Layout(delimiter, positions, number, len(headers))
    raise InputError("no line names the columns of a box", _COLUMNS, line=1)


def _box(row: Row, line: int) -> Box | None:
    x1, y1, x2, y2 = (shapes.number(row[key]) for key in _CORNERS)
    if not (row["class"] and math.isfinite(x1 + y1 + x2 + y2)):
        return None
    flag = CROWD if shapes.is_true(row.get("crowd")) else REGULAR
    return Box(text.normal(row["class"]), x1, y1, x2, y2, flag, line=line)


def _image_size(row: Row, box: Box) -> Size:
    """Some tables have the box's own size under `width` and `height`."""
    width, height = shapes.side(row.get("width")), shapes.side(row.get("height"))
    is_of_box = abs(box.x2 - box.x1 - width) <= 1 and abs(box.y2 - box.y1 - height) <= 1
    return (0, 0) if is_of_box else (width, height)


def _descriptions_near(path: Path) -> Path | None:
    """Open Images' table of class ids and names, where it is published and where FiftyOne keeps it."""
    above = path.parent.parent
    for folder in (path.parent, above, above / "metadata"):
        for name in filter(_DESCRIPTIONS.fullmatch, paths.contents(folder).files):
            return folder / name
    return None


def _described_names(path: Path) -> dict[str, str]:
    rows = csv.reader(line for _, line in text.read_lines(path))
    return {row[0]: text.normal(row[1].strip()) for row in rows if len(row) > 1}


def _header_with(*keys: str) -> str:
    """A regular expression for a line that has a header of each of these columns."""
    spellings = ("|".join("[ _-]?".join(header) for header in _HEADERS[key]) for key in keys)
    return "(?:^|\r)" + "".join(rf"(?=[^\r\n]{{0,2000}}(?<!\w)(?:{spelling})(?!\w))" for spelling in spellings)


FORMAT = WholeSplitFormat(
    "CSV",
    ".csv",
    read,
    signature=rf"(?im){_header_with('image', *_CORNERS)}|\A{_RETINANET_ROW}".encode(),
    subset_signature=f"(?im){_header_with('subset', *_CORNERS)}".encode(),
    is_fallback=True,
    omits_backgrounds=True,
)
