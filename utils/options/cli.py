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
    known = describe(kind)
    given, unknown = _build_parser(kind).parse_known_args(arguments)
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


def _build_parser(kind: type) -> _Parser:
    parser = _Parser(
        description=kind.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS, usage="%(prog)s [options]"
    )
    parser.add_argument("--version", action="version", version=f"Boxwright {files.version()}")
    # torch.distributed.launch passes this, and sets LOCAL_RANK to the same number.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    groups = {}
    for name, (hint, default, about) in describe(kind).items():
        if about.group not in groups:
            groups[about.group] = parser.add_argument_group(about.group)
        shown = _shown_default(default)
        help_text = f"{about.help} (default: {shown})" if shown else about.help
        groups[about.group].add_argument(*_flags(name, about), dest=name, help=help_text, **_arity(hint, about))
    return parser


def reference(kind: type, flags: bool = True) -> str:
    """Options as a Markdown table: a command's flags, or the keys of a file."""
    rows = [f"| {'Flag' if flags else 'Key'} | Default | Meaning |", "|---|---|---|"]
    for name, (hint, default, about) in describe(kind).items():
        if flags:
            usage = _usage(name, hint, about).replace("|", "\\|")
            rows.append(f"| `{usage}` | {_shown_default(default)} | {about.help} |")
        else:
            scope = f"{about.group.replace('_', '-')} head: " if about.group else ""
            rows.append(f"| `{name}` | {default} | {scope}{about.help} |")
    return "\n".join(rows)


def _usage(name: str, hint: Any, about: About) -> str:
    """How a flag is written, such as `--batch-size, --batch N`."""
    value = _arity(hint, about).get("metavar", "")
    if about.bare:
        value = f"[{value}]"
    elif typing.get_origin(hint) is tuple:
        value = f"{value}..."
    return f"{', '.join(_flags(name, about))} {value}".strip()


def _flags(name: str, about: About) -> list[str]:
    return [flag(spelling) for spelling in (name, *about.aliases)]


def _shown_default(default: object) -> str:
    if default is None or default is False:
        return ""
    return " ".join(default) if isinstance(default, tuple) else str(default)


def _arity(hint: Any, about: About) -> dict[str, Any]:
    """The arguments of `add_argument` that say how many values a flag takes, and what they are called."""
    main_type = alternatives(hint)[0]
    if main_type is bool:
        return {"action": "store_true"}
    takes_several = typing.get_origin(main_type) is tuple
    item_type = typing.get_args(main_type)[0] if takes_several else main_type
    if typing.get_origin(item_type) is Literal:
        metavar = "|".join(map(str, typing.get_args(item_type)))
    else:
        metavar = about.metavar or {int: "N", float: "X", str: "TEXT"}[item_type]
    if takes_several:
        is_one_value = item_type in alternatives(hint)  # as a size is: a second flag replaces the first
        return {"metavar": metavar, "nargs": "+", "action": "store" if is_one_value else "extend"}
    if about.bare:
        return {"metavar": metavar, "nargs": "?", "const": about.bare}
    return {"metavar": metavar}
