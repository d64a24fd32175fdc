"""Pascal VOC XML: a file an image, with corners in pixels."""

import math
from typing import NoReturn
from xml.etree import ElementTree
from xml.parsers import expat

from boxwright.utils.data.sources.formats.kinds import PerImageFormat
from boxwright.utils.data.sources.record import DIFFICULT, MAX_LABEL_BYTES, REGULAR, Box, Declared, Record
from boxwright.utils.errors import InputError
from boxwright.utils.system import text

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read(record: Record, declared: Declared) -> list[Box]:
    """The boxes of a record's XML file. The image size that it states, and each bad object, go on the record."""
    root = _parse(record.entry.label)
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
    line = int(element.attrib["line"])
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
    try:
        return float(element.findtext(path, "").replace(",", "."))
    except ValueError:
        return math.nan


def _parse(path: str) -> ElementTree.Element:
    """The file's tree, with each element's line as an attribute. ElementTree's own parser would expand entities."""
    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()

    def refuse_entity(*_: object) -> NoReturn:
        raise InputError("it declares XML entities", "Remove its DOCTYPE.", line=parser.CurrentLineNumber)

    parser.StartElementHandler = lambda tag, _: builder.start(tag.lower(), {"line": str(parser.CurrentLineNumber)})
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(text.read_bytes(path, MAX_LABEL_BYTES).lstrip(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise InputError(
            f"not valid XML: {error}", "Export it again, as UTF-8.", line=getattr(error, "lineno", 1)
        ) from None
    return builder.close()


FORMAT = PerImageFormat("Pascal VOC", ".xml", read)
