"""From keys in either spelling to a command's options, by the table of keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from boxwright.utils.errors import InputError, blame, suggest
from boxwright.utils.options import keys
from boxwright.utils.options.fields import alternatives, checked, describe, flag, parse, plain, spellings
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.system import console


class Translation:
    """The checked options, the hyp values and the notes that some keys come to."""

    def __init__(self, kind: type, values: Mapping[str, Any], file: str | Path = "") -> None:
        self.kind, self.command = kind, keys.command_of(kind)
        self.own: dict[str, Any] = {}
        self.hyp: dict[str, Any] = {}
        self._set_by: dict[str, str] = {}
        self._spellings = spellings(kind)
        self._call = keys.Call(self.command, {normal(key): plain(value) for key, value in values.items()})
        # With our own names alone, each means what its flag does.
        self._is_peer_spelling = any(key not in self._spellings for key in self._call.values)
        for key, value in self._call.values.items():
            with blame(file, getattr(values, "lines", {}).get(key, 0)):
                for name, converted in self._convert(key, value).items():
                    self._store(key, name, converted)

    @property
    def notes(self) -> list[str]:
        return self._call.notes

    def options(self) -> dict[str, Any]:
        """The options, with the hyp values as those of --set."""
        if not self.hyp:
            return self.own
        return self.own | {"set": (*self.own.get("set", ()), *(f"{key}={value}" for key, value in self.hyp.items()))}

    def options_over(self, stored: "Translation") -> dict[str, Any]:
        """The options of a file, with these laid over them."""
        replaced = {"weights", "cfg"} if "model" in self._call.values else set()
        if "hyp" in self.own:
            replaced |= {"set", "optimizer"}
        below, above = stored.options(), self.options()
        below = {name: value for name, value in below.items() if name not in replaced}
        if "set" in below and "set" in above:
            return below | above | {"set": below["set"] + above["set"]}
        return below | above

    def _convert(self, key: str, value: Any) -> dict[str, Any]:
        """Our names and values for one key."""
        if not is_key(self.kind, key):
            raise InputError(f"unknown key '{key}'", suggest(key, names_for(self.kind)))
        if value is None:
            is_optional = key in self._spellings and type(None) in alternatives(self._hint(key))
            return {key: None} if is_optional else {}
        row = keys.row_of(key, self.command)
        if row and (self._is_peer_spelling or not row.in_peer_spelling_only):
            return row.convert(key, value, self._call)
        if key in names_for(self.kind):
            return {key: value}
        if task := keys.other_task_of(key):
            self.notes.append(f"{key} has no effect: it is for {task}.")
        elif keys.word(value) == "false":
            self.notes.append(f"{key}=False has no effect: {self.command} has no such key.")
        else:
            raise _refusal(self.kind, key)
        return {}

    def _hint(self, spelling: str) -> Any:
        return describe(self.kind)[self._spellings[spelling]][0]

    def _store(self, key: str, spelling: str, value: Any) -> None:
        """Check a value under the key that the user wrote, and keep it under our name."""
        is_option = spelling in self._spellings
        kind, name, place = (self.kind, self._spellings[spelling], self.own) if is_option else (Hyp, spelling, self.hyp)
        if name not in describe(kind):
            raise _refusal(self.kind, key)
        if key != spelling:
            hint, _, about = describe(kind)[name]
            checked(key, value, hint, about.low, about.high)
        value = parse(kind, {spelling: value})[name]
        earlier = self._set_by.setdefault(name, key)
        are_aliases = earlier in self._spellings and key in self._spellings
        if place.get(name, value) != value and not are_aliases:
            raise InputError(f"{earlier} and {key} both set {name}, to different values", "Give one of them.")
        place[name] = value


def normal(key: object) -> str:
    return str(key).replace("-", "_")


def names_for(kind: type) -> list[str]:
    """The keys that a command takes."""
    command = keys.command_of(kind)
    listed = [name for row in keys.ROWS if command in row.commands for name in row.names.split()]
    return list(dict.fromkeys([*spellings(kind), *listed, *(describe(Hyp) if command == "train" else ())]))


def is_key(kind: type, key: str) -> bool:
    """Whether we know what this key means, even if only to refuse it."""
    return key in spellings(kind) or keys.is_listed(key) or key in describe(Hyp) or bool(retired_remedy(kind, key))


def retired_remedy(kind: type, key: str) -> str:
    """What to do instead of a flag of YOLOv5 that we do not have, if this is one."""
    retired: dict[str, str] = getattr(kind, "RETIRED", {})
    return retired.get(flag(key)) or retired.get(f"--{key}", "")


def _refusal(kind: type, key: str) -> InputError:
    if remedy := retired_remedy(kind, key):
        return InputError(f"{flag(key)} is a YOLOv5 flag that Boxwright does not have", remedy)
    return InputError(
        f"{keys.command_of(kind)} has no key '{key}'", "Drop it, or give it to the command that it is for."
    )


def tell(notes: list[str]) -> None:
    """Say in one notice what was converted, and what differs."""
    distinct = list(dict.fromkeys(notes))
    if distinct:
        console.notice("\n      ".join(distinct))
