"""Pascal VOC XML: a file an image, with corners in pixels."""

import math
from xml.etree import ElementTree

from boxwright.utils.data.sources.formats import shapes, xml_text
from boxwright.utils.data.sources.formats.kinds import PerImageFormat
from boxwright.utils.data.sources.record import DIFFICULT, MAX_LABEL_BYTES, REGULAR, Box, Declared, Record
from boxwright.utils.errors import InputError
from boxwright.utils.system import text

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read(record: Record, declared: Declared) -> list[Box]:
    """The boxes of a record's XML file. The image size that it states, and each bad object, go on the record."""
    root = xml_text.parse(record.entry.label, MAX_LABEL_BYTES)
    if root.tag != "annotation":
        raise InputError(f"<{root.tag}> is not Pascal VOC's <annotation>", "Export the labels as Pascal VOC.", line=1)
    width, height = _number(root, "size/width"), _number(root, "size/height")
    if math.isfinite(width + height):
        record.stated_size = round(width), round(height)
    boxes = []
    for element in root.iter("object"):
        try:
            boxes.append(_box(element))
        except InputError as error:
            record.refuse(error)
    return boxes


def _box(element: ElementTree.Element) -> Box:
    line = xml_text.line(element)
    name = text.normal(element.findtext("name", "").strip())
    x1, y1, x2, y2 = (_number(element, f"bndbox/{tag}") for tag in _CORNERS)
    if not name or not math.isfinite(x1 + y1 + x2 + y2):
        cause = f"an <object> needs a <name> and a <bndbox> with numbers in {', '.join(_CORNERS)}"
        raise InputError(cause, "Complete or remove it.", line=line)
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return Box(name, x1, y1, x2, y2, DIFFICULT if is_difficult else REGULAR, line=line, rotation=_rotation(element))


def _rotation(element: ElementTree.Element) -> float:
    """CVAT keeps a box's rotation among its attributes."""
    attribute = element.find("attributes/attribute[name='rotation']")
    return 0 if attribute is None else _number(attribute, "value")


def _number(element: ElementTree.Element, path: str) -> float:
    return shapes.number(element.findtext(path))


FORMAT = PerImageFormat("Pascal VOC", ".xml", read)
