"""What every dataset format is read into: one record an image, and findings about what was odd."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from boxwright.utils.errors import InputError
from boxwright.utils.images import Size

# A box's flag. The last two are not trained on, and count neither as found nor as missed.
REGULAR, CROWD, DIFFICULT = 0, 1, 2
MAX_CLASSES = 30_000
MAX_LABEL_BYTES = 50_000_000

# The kinds of finding, each with what it counts. The first two leave the image out.
BAD_LABEL, UNUSABLE = "bad_label", "unusable_image"
WARNINGS = {
    BAD_LABEL: "bad label rows or files, whose images are left out",
    UNUSABLE: "images that cannot be used and are left out",
    "size_mismatch": "images whose labels state another size; the boxes are taken as pixels of the image",
    "turned": "images whose labels state width and height swapped; a new run draws them into turned/",
    "shared_label": "images that share a label file with another",
    "black": "16-bit images that come out black in 8 bits; stretch their values",
    "unsupported": "images in a format that cannot be read; convert them to JPEG or PNG",
}
NOTICES = {
    "no_image": "labels with no image",
    "no_label": "images with no label file, taken as backgrounds",
    "empty_label": "empty label files, taken as backgrounds",
    "moved": "folders that are not where the file says, and were found near it",
    "commas": "label files with commas or semicolons, read all the same",
    "class_names": "label files with class names in place of numbers",
    "confidence": "label files with a sixth column, taken for a confidence or track id and ignored",
    "reversed": "boxes with their corners the wrong way round, put right",
    "clipped": "boxes partly outside their image, clipped",
    "no_area": "boxes with no area inside their image, dropped",
    "repeated": "repeated boxes, dropped",
}
FINDINGS = WARNINGS | NOTICES


@dataclass(frozen=True)
class Declared:
    """What a dataset's description says about its labels."""

    names: tuple[str, ...] | None = None


class Finding(NamedTuple):
    kind: str
    file: str
    line: int = 0
    detail: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.detail}" if self.detail else place

    @classmethod
    def of(cls, kind: str, error: InputError) -> "Finding":
        return cls(kind, str(error.file), error.line, f"{error.cause}. {error.remedy}")


class Box(NamedTuple):
    """One object, by its corners in pixels of the upright image."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float
    flag: int = REGULAR
    area: float = math.nan  # COCO's area of the outline; NaN stands for the box's own
    line: int = 0


# A box that has been checked, without its line. A plain tuple passes between processes several times faster.
KeptBox = tuple[str, float, float, float, float, int, float]


class Entry(NamedTuple):
    """An image that a split lists, with its label file, and with its boxes if that file serves many images."""

    image: str
    label: str = ""
    boxes: list[Box] | None = None
    stated_size: Size = (0, 0)
    id: str = ""  # the dataset's own id of the image, as JSON
    format: str = ""  # the name of the label file's format, once that is known


@dataclass
class Record:
    """An image and its labels, while they are read."""

    entry: Entry
    size: Size = (0, 0)
    stated_size: Size = (0, 0)  # by the label file, if it states one
    digest: int = 0
    boxes: list[KeptBox] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def usable(self) -> bool:
        return all(finding.kind not in (BAD_LABEL, UNUSABLE) for finding in self.findings)

    def note(self, kind: str, line: int = 0, detail: str = "") -> None:
        self.findings.append(Finding(kind, self.entry.label, line, detail))

    def note_once(self, kind: str, line: int) -> None:
        if all(finding.kind != kind for finding in self.findings):
            self.note(kind, line)

    def refuse(self, error: InputError, line: int = 0) -> None:
        self.note(BAD_LABEL, error.line or line, f"{error.cause}. {error.remedy}")


def id_order(identifier: int | str) -> tuple[bool, int | str]:
    """A sort key for the ids of images or classes, which may be numbers or text."""
    return isinstance(identifier, str), identifier
