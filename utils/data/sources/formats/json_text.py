"""Parsing a JSON label file, and telling the line of each of its boxes."""

import json
import re
from collections.abc import Callable
from typing import Any

from boxwright.utils.errors import InputError


def parse(content: bytes, remedy: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(content, object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        cause = f"not valid JSON: {getattr(error, 'msg', error)}"
        raise InputError(cause, remedy, line=getattr(error, "lineno", 0)) from None


def lines_of_key(content: bytes, key: str, count: int) -> list[int]:
    """The line of a key in each of the `count` objects that have it.

    All are 0 where lines would not help, or would be guessed: in a file of one line, or if other objects have the key.
    """
    lines = []
    line, counted_to = 1, 0
    for match in re.finditer(rb'"%s"\s*:' % key.encode(), content):
        line += content.count(b"\n", counted_to, match.start())
        counted_to = match.start()
        lines.append(line)
    return lines if len(lines) == count and line > 1 else [0] * count
