"""Taking the keys out of a command line: `key=value` words, and flags that only the table of keys knows."""

import os
import re
import typing
from collections.abc import Sequence
from typing import Any

from boxwright.utils.errors import InputError, suggest
from boxwright.utils.options.fields import PAIRS, RENAMINGS, alternatives, describe, flag, spellings
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.options.translation import is_key, names_for, normal

_KEY = re.compile(r"([A-Za-z][\w-]*)=(.*)", re.DOTALL)
_FLAG = re.compile(r"--?[A-Za-z]")


def split(kind: type, arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The command's own flags with their values, and the keys."""
    words, own = list(arguments), spellings(kind)
    flags: list[str] = []
    keys: dict[str, Any] = {}
    while words:
        word = words.pop(0)
        spelling, equals, attached = word.partition("=")
        name = normal(spelling.removeprefix("--"))
        if word.startswith("--") and name in own:
            flags += [flag(name) + equals + attached, *([] if equals else _take_values(kind, own[name], words))]
        elif word.startswith("--") and is_key(kind, name):
            has_value = not equals and words and not _FLAG.match(words[0]) and not _starts_key(kind, words[0])
            keys[name] = attached if equals else words.pop(0) if has_value else True
        elif word.startswith("--") and name == "local_rank":
            # torch.distributed.launch passes this, and sets LOCAL_RANK to the same number.
            del words[: 0 if equals else 1]
        elif _FLAG.match(word):
            return [*flags, word], keys  # the parser shows help, or refuses it
        elif _KEY.match(word):
            keys[name] = _value(kind, name, attached, words)
        elif name in names_for(kind) and _may_stand_alone(kind, name):
            keys[name] = True
        else:
            remedy = suggest(word, names_for(kind)) if word.isidentifier() else "See --help."
            raise InputError(f"unknown argument {word}", f"Write KEY=VALUE, with no spaces around the =. {remedy}")
    return flags, keys


def _take_values(kind: type, name: str, words: list[str]) -> list[str]:
    """Remove from `words` those that belong to the flag before them."""
    hint, _, about = describe(kind)[name]
    if alternatives(hint)[0] is bool or not words or _FLAG.match(words[0]):
        return []
    if about.bare and _starts_key(kind, words[0]) and not os.path.exists(words[0]):
        return []
    values = [words.pop(0)]
    item_type = _item_type(kind, name)
    while item_type and words and not _FLAG.match(words[0]):
        if match := _KEY.match(words[0]):
            is_pair_of_set = about.metavar == PAIRS and normal(match[1]) in describe(Hyp)
            is_renaming = about.metavar == RENAMINGS and _cannot_be_key(normal(match[1]), match[2])
            if item_type is not str or (_starts_key(kind, words[0]) and not is_pair_of_set and not is_renaming):
                break
        values.append(words.pop(0))
    return values


def _starts_key(kind: type, word: str) -> bool:
    match = _KEY.match(word)
    return match is not None and is_key(kind, normal(match[1]))


def _cannot_be_key(key: str, value: str) -> bool:
    """Whether a key that takes a number is given a word, as when `box=crate` renames a class."""
    takes_number = key in describe(Hyp) and describe(Hyp)[key][0] in (int, float)
    return takes_number and value[:1].isalpha() and value != "None"


def _item_type(kind: type, spelling: str) -> Any:
    """The type of each value of an option that takes several, else None."""
    name = spellings(kind).get(spelling)
    main_type = alternatives(describe(kind)[name][0])[0] if name else None
    return typing.get_args(main_type)[0] if typing.get_origin(main_type) is tuple else None


def _may_stand_alone(kind: type, key: str) -> bool:
    """Whether the key without a value can mean True, as in `show`. The table checks its own keys."""
    name = spellings(kind).get(key)
    if name is None:
        return key not in ("model", "mode", "task")
    hint, _, about = describe(kind)[name]
    return hint is bool or isinstance(about.bare, str)


def _value(kind: type, key: str, text: str, words: list[str]) -> Any:
    """The value of a key: None, a list or text. A list that the shell has split at its spaces is taken from `words`."""
    if text == "None":
        return None
    if not _item_type(kind, key) and key != "device":
        return text
    if text.startswith(("[", "(")):
        while not text.endswith(("]", ")")):
            if not words:
                raise InputError(f"the list in {key}={text} is not closed", "End it with ].")
            text += " " + words.pop(0)
        text = text[1:-1]
    elif "," not in text:
        return text
    return [item.strip().strip("'\"") for item in text.split(",") if item.strip()]
