"""CVAT's XML for images: one file for a task or a project, with shapes in pixels."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from boxwright.utils.data.sources.formats import shapes, xml_text
from boxwright.utils.data.sources.formats.kinds import WholeSplitFormat
from boxwright.utils.data.sources.record import BAD_LABEL, Box, Entry, Finding, checked_names
from boxwright.utils.errors import InputError, blame
from boxwright.utils.system import text

MAX_BYTES = 500_000_000
_WITHOUT_AREA = ("points", "polyline", "skeleton")
_OF_WHOLE_IMAGE = "tag"
_OUTLINES = ("polygon", "mask")
_CUBOID_CORNERS = ("tl1", "bl1", "tr1", "br1", "tl2", "bl2", "tr2", "br2")
_EXPORT = "Export the labels from CVAT as 'CVAT for images 1.1'."


def read(path: Path) -> Iterator[Entry]:
    for image in sorted(_parse(path).findall("image"), key=lambda image: image.get("name", "")):
        name = image.get("name", "").strip()
        if not name:
            raise InputError("an <image> has no name", _EXPORT, line=xml_text.line(image))
        parts, findings = [], []
        for shape in image:
            line = xml_text.line(shape)
            if shape.tag in _WITHOUT_AREA:
                findings.append(Finding("no_box", str(path), line, f"{shape.tag} '{shape.get('label')}'"))
            elif shape.tag != _OF_WHOLE_IMAGE:
                try:
                    parts.append((_box(shape, line), _group(shape)))
                except InputError as error:
                    findings.append(Finding(BAD_LABEL, str(path), line, f"{name}: {error.cause}. {error.remedy}"))
        size = shapes.side(image.get("width")), shapes.side(image.get("height"))
        subset = image.get("subset", "")
        yield Entry(name, boxes=shapes.joined(parts), stated_size=size, subset=subset, findings=tuple(findings))


def categories(path: Path) -> dict[str, Any]:
    """The labels that can have a box, in the task's order. A skeleton's joints are labels too, with a parent."""
    with blame(path):
        names = [
            label.findtext("name", "").strip()
            for label in _parse(path).iterfind("meta//labels/label")
            if label.findtext("type") not in (*_WITHOUT_AREA, _OF_WHOLE_IMAGE) and label.find("parent") is None
        ]
        unique_names = dict.fromkeys(checked_names(names, may_repeat=True))
    return {name: number for number, name in enumerate(unique_names)}


def _parse(path: Path) -> Element:
    root = xml_text.parse(path, MAX_BYTES)
    if root.tag != "annotations":
        raise InputError(f"<{root.tag}> is not CVAT's <annotations>", _EXPORT, line=1)
    if (track := root.find("track")) is not None:
        cause = "this is 'CVAT for video', whose tracks name no image files"
        raise InputError(cause, f"{_EXPORT} Tick 'Save images'.", line=xml_text.line(track))
    return root


def _group(shape: Element) -> str | None:
    group = shape.get("group_id", "0")
    return group if shape.tag in _OUTLINES and group != "0" else None


def _box(shape: Element, line: int) -> Box:
    name = text.normal(shape.get("label", "").strip())
    try:
        corners = _corners(shape)
    except ValueError:
        raise InputError(f"a coordinate of a <{shape.tag}> is missing or no number", _EXPORT) from None
    if not name:
        raise InputError(f"a <{shape.tag}> has no label", _EXPORT)
    rotation = shapes.number(shape.get("rotation", 0)) if shape.tag == "box" else 0
    return Box(name, *corners, line=line, rotation=rotation)


def _corners(shape: Element) -> shapes.Corners:
    def numbers(*keys: str) -> list[float]:
        return [shapes.number(shape.get(key)) for key in keys]

    if shape.tag == "box":
        return shapes.around([numbers("xtl", "ytl"), numbers("xbr", "ybr")])
    if shape.tag == "polygon":
        return shapes.around([point.split(",") for point in shape.get("points", "").strip("; ").split(";")])
    if shape.tag == "cuboid":
        return shapes.around([numbers(f"x{corner}", f"y{corner}") for corner in _CUBOID_CORNERS])
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return shapes.around([(left, top), (left + width, top + height)])
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
        angle = math.radians(shapes.number(shape.get("rotation", 0)))
        reach_x = math.hypot(radius_x * math.cos(angle), radius_y * math.sin(angle))
        reach_y = math.hypot(radius_x * math.sin(angle), radius_y * math.cos(angle))
        return shapes.around([(x - reach_x, y - reach_y), (x + reach_x, y + reach_y)])
    raise InputError(f"<{shape.tag}> is not a known shape", "Draw it as a box or a polygon.")


FORMAT = WholeSplitFormat(
    "CVAT",
    ".xml",
    read,
    signature=rb"(?s)<annotations[\s>].*<(meta|image|track)[\s>]",
    subset_signature=rb"<image\s[^>]*\ssubset=",
    categories=categories,
    is_fallback=True,
)
