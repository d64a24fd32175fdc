"""Command lines, made from the option dataclasses."""

import argparse
import gc
import sys
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

from boxwright.utils.errors import InputError, as_failure, suggest
from boxwright.utils.options.fields import About, alternatives, describe, flag
from boxwright.utils.system import console, files


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message, "See --help.")


def main(kind: type, run: Callable[..., object]) -> None:
    """Call `run` with the flags that were given. A failure becomes one message and an exit status."""
    gc.freeze()  # a full collection would otherwise spend a third of a second on torch's modules
    try:
        run(**parse(kind, sys.argv[1:]))
    except (Exception, KeyboardInterrupt) as error:
        failure = as_failure(error)
        if failure is None:
            raise
        if not failure.shown:
            console.failure(failure)
        sys.exit(failure.status)


def parse(kind: type, arguments: Sequence[str]) -> dict[str, Any]:
    """The options on a command line, still as text. Those that were not given are absent."""
    parser = _Parser(
        description=kind.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS, usage="%(prog)s [options]"
    )
    parser.add_argument("--version", action="version", version=f"Boxwright {files.version()}")
    # torch.distributed.launch passes this, and sets LOCAL_RANK to the same number.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    known = describe(kind)
    groups = {
        title: parser.add_argument_group(title) for title in dict.fromkeys(about.group for *_, about in known.values())
    }
    for name, (hint, default, about) in known.items():
        help_text = about.help + (f" (default: {shown})" if (shown := _default(default)) else "")
        groups[about.group].add_argument(*_flags(name, about), dest=name, help=help_text, **_arity(hint, about))

    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        word = unknown[0].partition("=")[0]
        if remedy := getattr(kind, "RETIRED", {}).get(word):
            raise InputError(f"{word} is a YOLOv5 flag that Boxwright does not have", remedy)
        raise InputError(f"unknown argument {word}", suggest("--" + word.lstrip("-"), map(flag, known)))
    if getattr(given, "cache", "") == "val":
        raise InputError(
            "--cache val is a YOLOv5 flag that Boxwright does not have",
            "Use --cache ram or --cache disk: both cover val.",
        )
    return {name: value for name, value in vars(given).items() if name in known}


def reference(kind: type, flags: bool = True) -> str:
    """Options as a Markdown table: a command's flags, or the keys of a file."""
    rows = [f"| {'Flag' if flags else 'Key'} | Default | Meaning |", "|---|---|---|"]
    for name, (hint, default, about) in describe(kind).items():
        value = _arity(hint, about).get("metavar", "")
        value = f"[{value}]" if about.bare else f"{value}..." if typing.get_origin(hint) is tuple else value
        spelling = f"{', '.join(_flags(name, about))} {value}".strip().replace("|", "\\|") if flags else name
        scope = f"{about.group.replace('_', '-')} head: " if about.group and not flags else ""
        rows.append(f"| `{spelling}` | {_default(default) if flags else default} | {scope}{about.help} |")
    return "\n".join(rows)


def _flags(name: str, about: About) -> list[str]:
    return [flag(spelling) for spelling in (name, *about.aliases)]


def _default(default: object) -> str:
    return (
        " ".join(default) if isinstance(default, tuple) else "" if default is None or default is False else str(default)
    )


def _arity(hint: Any, about: About) -> dict[str, Any]:
    first = alternatives(hint)[0]
    if first is bool:
        return {"action": "store_true"}
    several = typing.get_origin(first) is tuple
    item = typing.get_args(first)[0] if several else first
    if typing.get_origin(item) is Literal:
        metavar = "|".join(map(str, typing.get_args(item)))
    else:
        metavar = about.metavar or {int: "N", float: "X", str: "TEXT"}[item]
    if several:
        return {"metavar": metavar, "nargs": "+", "action": "extend"}
    return {"metavar": metavar} | ({"nargs": "?", "const": about.bare} if about.bare else {})
