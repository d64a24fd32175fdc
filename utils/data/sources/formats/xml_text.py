"""Parsing an XML label file, with the line of each element."""

from pathlib import Path
from typing import NoReturn
from xml.etree import ElementTree
from xml.parsers import expat

from boxwright.utils.errors import InputError
from boxwright.utils.system import text

_LINE = "#line"  # no attribute of a file can have this name


def parse(path: str | Path, most_bytes: int) -> ElementTree.Element:
    """The file's tree, with its tags in lower case. ElementTree's own parser would expand entities."""
    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()

    def start(tag: str, attributes: dict[str, str]) -> None:
        builder.start(tag.lower(), attributes | {_LINE: str(parser.CurrentLineNumber)})

    def refuse_entity(*_: object) -> NoReturn:
        raise InputError("it declares XML entities", "Remove its DOCTYPE.", line=parser.CurrentLineNumber)

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(text.read_bytes(path, most_bytes).lstrip(), True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise InputError(
            f"not valid XML: {error}", "Export it again, as UTF-8.", line=getattr(error, "lineno", 1)
        ) from None
    return builder.close()


def line(element: ElementTree.Element) -> int:
    return int(element.attrib[_LINE])
