"""Reading the text and yaml files that users write."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from boxwright.utils.errors import InputError, blame

MAX_YAML_BYTES = 10_000_000
MAX_YAML_VALUES = 200_000
MAX_YAML_DEPTH = 20
MAX_TEXT_BYTES = 1_000_000_000
EMPTY = ("", "null", "Null", "NULL", "~", "None", None)


class Mapping(dict[str, Any]):
    """A yaml mapping that knows the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}

    def put(self, key: str, value: Any, line: int) -> None:
        self[key] = value
        self.lines[key] = line


class Sequence(list[Any]):
    """A yaml sequence that knows the line of each item."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[int] = []


def normal(name: str) -> str:
    """One spelling of a name: macOS and Windows write an accented letter with different code points."""
    return unicodedata.normalize("NFC", name)


def read_bytes(path: str | Path, limit: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if file.seek(0, os.SEEK_END) > limit:
                raise InputError(f"larger than the limit of {limit:,} bytes", "Check that it is the right file.", path)
            file.seek(0)
            return file.readall()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", "Check the path and its permissions.", path) from None


def read_lines(path: str | Path, limit: int = MAX_TEXT_BYTES) -> Iterator[tuple[int, str]]:
    """The lines of a text file that are not blank, stripped, each with its number."""
    content = read_bytes(path, limit)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            "not UTF-8 text", "Save it as UTF-8.", path, content.count(b"\n", 0, error.start) + 1
        ) from None
    if "\0" in text:
        raise InputError("not UTF-8 text: it holds zero bytes", "Save it as UTF-8.", path, 1)
    return ((number, line) for number, raw in enumerate(text.splitlines(), 1) if (line := raw.strip()))


def read_yaml(path: Path) -> Mapping:
    """A yaml file's top mapping, with every scalar as the text that was typed.

    YAML's own typing turns the class `no` into False and `007` into 7, and leaves `1e-3` a string. So the reader of
    each key converts it, knowing what it should be.
    """
    with blame(path):
        try:
            content = _Composer(read_bytes(path, MAX_YAML_BYTES)).document()
        except yaml.MarkedYAMLError as error:
            escape = "quoted scalar" in str(error.context) and "end of" not in str(error.problem)
            remedy = (
                "Write paths with / or in single quotes."
                if escape
                else "Check brackets and quotes, and indent with spaces."
            )
            line = error.problem_mark.line + 1 if error.problem_mark else 0
            raise InputError(f"not valid yaml: {error.problem}", remedy, line=line) from None
        except (yaml.YAMLError, UnicodeError):
            raise InputError("not UTF-8 text", "Save it as UTF-8.") from None
        if not isinstance(content, Mapping):
            raise InputError("holds no 'key: value' lines", "Check that it is the right file.")
    return content


class _Composer:
    """Builds values from yaml events. It counts an alias at its full size, so that none can run away."""

    def __init__(self, content: bytes) -> None:
        self.events: Iterator[Any] = yaml.parse(content, yaml.CBaseLoader)
        self.anchors: dict[str | None, tuple[Any, int]] = {}
        self.count = 0

    def document(self) -> Any:
        values = [self.value(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]
        if len([value for value in values if value]) > 1:
            raise InputError("holds several yaml documents", "Remove the '---' between them.")
        return next(filter(None, values), None)

    def value(self, event: Any, depth: int) -> Any:
        line, start = event.start_mark.line + 1, self.count
        if isinstance(event, yaml.AliasEvent) and event.anchor not in self.anchors:
            raise InputError(f"*{event.anchor} refers to nothing", "Put the text in quotes.", line=line)
        self.count += self.anchors[event.anchor][1] if isinstance(event, yaml.AliasEvent) else 1
        if self.count > MAX_YAML_VALUES or depth > MAX_YAML_DEPTH:
            limits = f"{MAX_YAML_VALUES:,} values and {MAX_YAML_DEPTH} levels"
            raise InputError(f"expands past the limit of {limits}", "Check its aliases.", line=line)
        if isinstance(event, yaml.AliasEvent):
            return self.anchors[event.anchor][0]
        if isinstance(event, yaml.ScalarEvent):
            value: Any = event.value
        else:
            value = self.mapping(depth) if isinstance(event, yaml.MappingStartEvent) else self.sequence(depth)
        self.anchors[event.anchor] = value, self.count - start
        return value

    def sequence(self, depth: int) -> Sequence:
        items = Sequence()
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            items.lines.append(event.start_mark.line + 1)
            items.append(self.value(event, depth + 1))
        return items

    def mapping(self, depth: int) -> Mapping:
        mapping, items = Mapping(), self.sequence(depth)
        for key, value, line in zip(map(str, items[::2]), items[1::2], items.lines[::2], strict=True):
            if key in mapping:
                raise InputError(f"'{key}' is already set on line {mapping.lines[key]}", "Keep one of them.", line=line)
            mapping.put(key, value, line)
        return mapping
