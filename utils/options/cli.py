"""Command lines, made from the option dataclasses."""

import argparse
import gc
import sys
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NoReturn

from boxwright.utils.errors import InputError, as_failure, suggest
from boxwright.utils.options import keys, words
from boxwright.utils.options.fields import About, alternatives, describe, flag, spellings
from boxwright.utils.options.translation import names_for
from boxwright.utils.system import console, files


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message, "See --help.")


def main(kind: type, run: Callable[..., object]) -> None:
    """Call `run` with the flags and keys that were given."""
    gc.freeze()  # a full collection would otherwise spend a third of a second on torch's modules
    warnings.filterwarnings("ignore", "Image size .* could be decompression bomb")  # images.py has its own limit
    with exiting_on_failure():
        run(**parse(kind, sys.argv[1:]))


@contextmanager
def exiting_on_failure() -> Iterator[None]:
    """A failure in this block becomes one message and an exit status."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        failure = as_failure(error)
        if failure is None:
            raise
        if not failure.shown:
            console.failure(failure)
        sys.exit(failure.status)


def parse(kind: type, arguments: Sequence[str]) -> dict[str, Any]:
    """The flags and keys on a command line, still as text. Those that were not given are absent."""
    own_flags, given_keys = words.split(kind, arguments)
    namespace, unknown = _build_parser(kind).parse_known_args(own_flags)
    if unknown:
        word = unknown[0].partition("=")[0]
        raise InputError(f"unknown argument {word}", suggest("--" + word.lstrip("-"), map(flag, names_for(kind))))
    # A list of one is spelt with brackets: `--freeze 3` is `freeze=3`, and not `freeze=[3]`.
    given = {name: _unwrapped(value) for name, value in vars(namespace).items()}
    if given.get("cache") == "val":
        raise InputError(
            "--cache val is a YOLOv5 flag that Boxwright does not have",
            "Use --cache ram or --cache disk: both cover val.",
        )
    for key in given_keys:
        if (name := spellings(kind).get(key, "")) in given:
            raise InputError(f"{key} is given twice, also as {flag(name)}", "Keep one of them.")
    # `mode` marks the spelling as Ultralytics', whose user is told where a key of the same name differs.
    return given | {"mode": keys.command_of(kind)} | given_keys if given_keys else given


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _build_parser(kind: type) -> _Parser:
    other_names = [name for name in names_for(kind) if name not in spellings(kind)]
    parser = _Parser(
        prog=console.command(keys.command_of(kind)),
        usage="%(prog)s [--flag VALUE ...] [key=value ...]",
        description=kind.__doc__,
        epilog=f"Each flag is a key too, as in imgsz=640. More keys, which docs/migrating.md explains: "
        f"{', '.join(other_names)}.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--version", action="version", version=f"Boxwright {files.version()}")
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
