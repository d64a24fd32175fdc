"""Reading the text and yaml files that users write."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from boxwright.utils.errors import InputError, blame
from boxwright.utils.system.signatures import what_it_is

MAX_YAML_BYTES = 10_000_000
MAX_YAML_VALUES = 200_000
MAX_YAML_DEPTH = 20
MAX_TEXT_BYTES = 1_000_000_000
EMPTY = ("", "null", "Null", "NULL", "~", "None", None)
# What `what_it_is` may say of a file that is what its suffix says. JSON is yaml too.
_CONTENTS = {
    ".json": "a JSON file",
    ".yaml": "a JSON file",
    ".yml": "a JSON file",
    ".xml": "an XML file",
    ".zip": "a zip archive",
}
_FAILED_DOWNLOADS = ("a web page", "a Git LFS pointer")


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


def is_valid(name: str) -> bool:
    """Whether text can be written as UTF-8. An escape in JSON can give half of a character, which cannot."""
    return not any(unicodedata.category(character) == "Cs" for character in name)


def misnamed(path: str | Path) -> InputError | None:
    """The error for a text or zip file whose first bytes show that it is not what its name says."""
    try:
        content = what_it_is(path)
    except OSError:
        return None
    suffix = os.path.splitext(path)[1].lower()
    if content in ("", _CONTENTS.get(suffix)):
        return None
    return InputError(f"it is {content}", "Put the right file in its place, or name another.", path)


@contextmanager
def naming_true_content(path: str | Path) -> Iterator[None]:
    """If a file cannot be read in this block because it is something else, say that instead."""
    try:
        yield
    except InputError as error:
        raise misnamed(path) or error from None


def refuse_failed_download(path: str | Path) -> None:
    """For the kinds of file that any text could pass for."""
    if what_it_is(path).startswith(_FAILED_DOWNLOADS) and (error := misnamed(path)):
        raise error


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
        line_number = content.count(b"\n", 0, error.start) + 1
        raise misnamed(path) or InputError("not UTF-8 text", "Save it as UTF-8.", path, line_number) from None
    if "\0" in text:
        raise misnamed(path) or InputError("not UTF-8 text: it holds zero bytes", "Save it as UTF-8.", path, 1)
    return ((number, line) for number, raw in enumerate(text.splitlines(), 1) if (line := raw.strip()))


def read_yaml(path: Path) -> Mapping:
    """A yaml file's top mapping, with every scalar as the text that was typed.

    YAML's own typing turns the class `no` into False and `007` into 7, and leaves `1e-3` a string. So the reader of
    each key converts it, knowing what it should be.
    """
    with blame(path), naming_true_content(path):
        source = read_bytes(path, MAX_YAML_BYTES)
        refuse_failed_download(path)
        try:
            content = _Composer(source).document()
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(error) from None
        except (yaml.YAMLError, UnicodeError):
            raise InputError("not UTF-8 text, or it has control characters", "Save it as plain UTF-8.") from None
        if not isinstance(content, Mapping):
            raise InputError("holds no 'key: value' lines", "Check that it is the right file.")
    return content


def _syntax_error(error: yaml.MarkedYAMLError) -> InputError:
    is_bad_escape = "quoted scalar" in str(error.context) and "end of" not in str(error.problem)
    if is_bad_escape:
        remedy = "In double quotes a backslash starts an escape. Use single quotes, or / in a path."
    else:
        remedy = "Check brackets and quotes, and indent with spaces."
    line = error.problem_mark.line + 1 if error.problem_mark else 0
    return InputError(f"not valid yaml: {error.problem}", remedy, line=line)


class _Anchored(NamedTuple):
    """A value that an alias may repeat, and what each repeat adds."""

    value: Any
    value_count: int
    text_bytes: int
    levels: int


class _Composer:
    """Builds values from yaml events. It counts an alias at its full size and depth, so that none can run away."""

    def __init__(self, content: bytes) -> None:
        self.events: Iterator[Any] = yaml.parse(content, yaml.CBaseLoader)
        self.anchors: dict[str, _Anchored] = {}
        self.value_count = 0
        self.text_bytes = 0
        self.deepest = 0  # level within the value that is being built

    def document(self) -> Any:
        values = [self.value(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]
        if len([value for value in values if value]) > 1:
            raise InputError("holds several yaml documents", "Remove the '---' between them.")
        return next(filter(None, values), None)

    def value(self, event: Any, depth: int) -> Any:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise InputError(f"*{event.anchor} refers to nothing", "Put the text in quotes.", line=line)
            anchored = self.anchors[event.anchor]
            self.count(anchored.value_count, anchored.text_bytes, depth + anchored.levels, line)
            return anchored.value

        values_before, bytes_before, deepest_before = self.value_count, self.text_bytes, self.deepest
        self.deepest = depth
        if isinstance(event, yaml.ScalarEvent):
            self.count(1, len(event.value.encode()), depth, line)
            value: Any = event.value
        else:
            self.count(1, 0, depth, line)
            value = self.mapping(depth) if isinstance(event, yaml.MappingStartEvent) else self.sequence(depth)
        if event.anchor:
            added_values, added_bytes = self.value_count - values_before, self.text_bytes - bytes_before
            self.anchors[event.anchor] = _Anchored(value, added_values, added_bytes, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return value

    def count(self, values: int, text_bytes: int, depth: int, line: int) -> None:
        self.value_count += values
        self.text_bytes += text_bytes
        self.deepest = max(self.deepest, depth)
        if self.value_count > MAX_YAML_VALUES or self.text_bytes > MAX_YAML_BYTES or depth > MAX_YAML_DEPTH:
            limits = f"{MAX_YAML_VALUES:,} values, {MAX_YAML_BYTES:,} bytes or {MAX_YAML_DEPTH} levels"
            remedy = "Check its aliases, which count in full." if self.anchors else "Check that it is the right file."
            raise InputError(f"it goes past the limit of {limits}", remedy, line=line)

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
