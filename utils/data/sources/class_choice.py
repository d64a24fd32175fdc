"""What --classes makes of a dataset's classes: which are kept, in which order, and under which names."""

from collections.abc import Sequence

from boxwright.utils.data.sources.record import checked_names
from boxwright.utils.errors import InputError, suggest
from boxwright.utils.system import console, text

_MOST_LISTED = 30


def resolve(choice: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """The new name of each class that is kept, in the order of the choice. With no choice, all keep their own."""
    if not choice:
        return {name: name for name in names}
    new_names: dict[str, str] = {}
    for written in choice:
        name, new_name = _read(text.normal(written), names)
        if new_names.setdefault(name, new_name) != new_name:
            cause = f"the class '{name}' is chosen as both '{new_names[name]}' and '{new_name}'"
            raise InputError(cause, "Choose each class once.")
    checked_names(list(dict.fromkeys(new_names.values())))
    return new_names


def _read(written: str, names: Sequence[str]) -> tuple[str, str]:
    """A class's name may hold `=` itself, so the longest start that is a class counts."""
    if name := _class_of(written, names):
        return name, name
    for position in reversed([position for position, character in enumerate(written) if character == "="]):
        old, new = written[:position].strip(), written[position + 1 :].strip()
        if name := _class_of(old, names):
            if not new:
                raise InputError(f"'{written}' gives the class no new name", "Write it as puppy=dog.")
            is_by_number = old != name  # then `2=0` merges class 2 into class 0
            return name, (is_by_number and _class_of(new, names)) or new
    unknown = written.partition("=")[0].strip() or written
    raise InputError(f"the chosen class '{unknown}' is not in the dataset", _nearest(unknown, names))


def _class_of(word: str, names: Sequence[str]) -> str | None:
    """The class with this name, else with this number."""
    if word in names:
        return word
    is_number = word.isascii() and word.isdecimal() and len(word) < 10 and int(word) < len(names)
    return names[int(word)] if is_number else None


def _nearest(word: str, names: Sequence[str]) -> str:
    if same_letters := [name for name in names if name.casefold() == word.casefold()]:
        return f"Did you mean '{same_letters[0]}'?"
    if longer := [name for name in names if word in name.split()]:
        return f"Did you mean '{longer[0]}'? Put a name with spaces in quotes."
    remedy = suggest(word, names)
    return remedy if remedy.startswith("Did") else f"Choose from: {console.listing(names, _MOST_LISTED)}."
