"""What others use of options: their declaration, and `parse`, which puts the table of keys in front of the parser."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from boxwright.utils.options import peer_files
from boxwright.utils.options.declaration import checked, describe, environment, flag, option, parse_own
from boxwright.utils.options.keys import command_of
from boxwright.utils.options.translation import Translation, tell

__all__ = ["checked", "describe", "environment", "flag", "option", "parse"]


def parse(kind: type, values: Mapping[str, Any], file: str | Path = "") -> dict[str, Any]:
    """Check and convert values. A command also takes Ultralytics' keys, except from a `file` of our own."""
    if file or not command_of(kind):
        return parse_own(kind, values, file)
    values, peer_file = peer_files.take_options_file(kind, values)
    given = Translation(kind, values)
    if peer_file is None:
        tell(given.notes)
        return given.options()
    stored = peer_file.translated(kind, overridden=values.keys())
    tell([*stored.notes, *given.notes])
    return given.options_over(stored)
