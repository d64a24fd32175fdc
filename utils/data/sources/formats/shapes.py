"""Numbers and outlines, as the formats of labelling tools write them."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from boxwright.utils.data.sources.record import Box

Corners = tuple[float, float, float, float]


def number(value: Any) -> float:
    """NaN for what is no number. Text may have a decimal comma."""
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def side(value: Any) -> int:
    """A stated width or height, or 0 if there is none."""
    length = number(value)
    return round(length) if math.isfinite(length) else 0


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def around(points: Sequence[Sequence[Any]]) -> Corners:
    """The box around some points. Raises ValueError unless each is two finite numbers."""
    xs, ys = [number(x) for x, _ in points], [number(y) for _, y in points]
    if not math.isfinite(sum(xs) + sum(ys)):
        raise ValueError("not a number")
    return min(xs), min(ys), max(xs), max(ys)


def joined(parts: Iterable[tuple[Box, Hashable]]) -> list[Box]:
    """One box for the outlines that share a class and a group: they are the visible parts of one object.

    A box whose group is None stands alone.
    """
    boxes: dict[Hashable, Box] = {}
    for position, (box, group) in enumerate(parts):
        key = position if group is None else (box.name, group)
        if first := boxes.get(key):
            x1, y1, x2, y2 = around([(first.x1, first.y1), (first.x2, first.y2), (box.x1, box.y1), (box.x2, box.y2)])
            box = first._replace(x1=x1, y1=y1, x2=x2, y2=y2)
        boxes[key] = box
    return list(boxes.values())
