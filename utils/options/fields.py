"""Frozen dataclasses as options: one declaration gives a field its type, limits, flag, help and reference entry."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from boxwright.utils.errors import InputError, blame, suggest
from boxwright.utils.system.text import EMPTY

T = TypeVar("T")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclasses.dataclass(frozen=True)
class About:
    """What is known of an option besides its type and default."""

    help: str
    group: str = ""
    aliases: tuple[str, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    bare: object = None  # the value of the flag when nothing follows it
    metavar: str | None = None
    fixed: bool = False  # part of what a run is, so that a resume cannot change it


def option(default: T, help: str, group: str = "", **about: Any) -> T:
    return dataclasses.field(default=default, metadata={"about": About(help, group, **about)})


def describe(kind: type) -> dict[str, tuple[Any, Any, About]]:
    """The type, default and description of each option of a dataclass, by name."""
    return {field.name: (field.type, field.default, field.metadata["about"]) for field in dataclasses.fields(kind)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the type itself."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def parse(kind: type, values: Mapping[str, Any], file: str | Path = "") -> dict[str, Any]:
    """Check and convert values from a command line, a yaml file or a call. Aliases become names."""
    known = describe(kind)
    names = {alias: name for name, (_, _, about) in known.items() for alias in (name, *about.aliases)}
    parsed = {}
    for key, value in values.items():
        with blame(file, getattr(values, "lines", {}).get(key, 0)):
            name = names.get(key.replace("-", "_"))
            if name is None:
                raise InputError(f"unknown key '{key}'", suggest(key, known))
            hint, _, about = known[name]
            parsed[name] = checked(key, value, hint, about.low, about.high)
    return parsed


def checked(key: str, value: Any, hint: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """A value as the type `hint`, with every number in it from `low` to `high`."""
    try:
        converted = _convert(value, hint)
    except ValueError:
        raise InputError(f"{key} cannot be {value!r}", f"Give {_wanted(hint)}.") from None
    for number in converted if isinstance(converted, tuple) else [converted]:
        if isinstance(number, int | float) and not low <= number <= high:
            span = f"from {low:g} to {high:g}" if high < math.inf else f"of {low:g} or more"
            raise InputError(f"{key} cannot be {number}", f"Give a value {span}.")
    return converted


def _convert(value: Any, hint: Any) -> Any:
    """A value, or the text of one, as the type `hint`. Raises ValueError."""
    first, *others = alternatives(hint)
    if type(None) in others and value in EMPTY:
        return None
    if isinstance(value, dict) and dict[str, Any] in others:
        return dict(value)
    if typing.get_origin(first) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_convert(item, typing.get_args(first)[0]) for item in items)
    if not isinstance(value, str | int | float | os.PathLike) and not hasattr(value, "__float__"):
        raise ValueError(value)
    text = str(value)
    if typing.get_origin(first) is Literal or first is bool:
        choices = _TRUTH if first is bool else {str(choice).lower(): choice for choice in typing.get_args(first)}
        if text.lower() not in choices:
            raise ValueError(value)
        return choices[text.lower()]
    if first is str:
        return text
    number = float(text)
    if not math.isfinite(number) or (first is int and not number.is_integer()):
        raise ValueError(value)
    return int(text) if first is int and text.isdecimal() else first(number)


def _wanted(hint: Any) -> str:
    first = alternatives(hint)[0]
    if typing.get_origin(first) is Literal:
        return "one of " + ", ".join(map(str, typing.get_args(first)))
    if typing.get_origin(first) is tuple:
        return f"{_wanted(typing.get_args(first)[0])}, or several"
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[first]


def environment(name: str, default: float) -> float:
    """A number from an environment variable."""
    return float(checked(name, os.environ.get(name, default), float, low=0))
