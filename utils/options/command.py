"""What a command was given, from a command line or from Python, with the table of keys in front of the parser."""

from collections.abc import Mapping
from typing import Any

from boxwright.utils.options import peer_files
from boxwright.utils.options.translation import Translation, tell


def parse_command(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The checked options that these keys come to, in either spelling, over those of a peer's file that they name."""
    values, peer_file = peer_files.take_options_file(kind, values)
    given = Translation(kind, values)
    if peer_file is None:
        tell(given.notes)
        return given.options()
    stored = peer_file.translated(kind, overridden=values.keys())
    tell([*stored.notes, *given.notes])
    return given.options_over(stored)
