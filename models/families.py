"""Our model yaml: one file a family, whose `scales` give its sizes. The letter in yolov5s.yaml picks one."""

import re
from pathlib import Path
from typing import Any

from boxwright.models.spec import HeadSpec, ModelSpec, Scale, make_layer
from boxwright.utils.errors import InputError, blame, suggest
from boxwright.utils.options.fields import checked
from boxwright.utils.system import files, text
from boxwright.utils.system.text import Mapping

FORMAT = 1
FOLDER = Path(__file__).resolve().parent
_SIZED_NAME = re.compile(r"(.*?\d+)([nsmlx])(6?)(u?(?:[-_.].*)?)")
_KEYS = ("format", "base", "activation", "scales", "layers", "head")
_HEAD_KEYS = ("kind", "from", "anchors", "separable")


def find(name: str) -> tuple[Path, str]:
    """The file that a model's name stands for, and the letter of its size, if the name has one."""
    path = Path(name).expanduser()
    candidates, letter = [path], ""
    if match := _SIZED_NAME.fullmatch(path.stem):
        family, letter, p6, variant = match.groups()
        candidates.append(path.with_stem(family + ("-p6" if p6 else "") + variant))
    if files.may_be_packaged(name):
        candidates += [FOLDER / candidate.with_suffix(".yaml").name for candidate in candidates]
    for candidate in candidates:
        if candidate.is_file():
            return candidate, letter
    sized = [
        f"{family}{size}{variant}.yaml"
        for family, variant in (("yolov5", ""), ("yolov5", "6"), ("yolov5", "u"), ("yolov8", ""), ("yolo11", ""))
        for size in "nsmlx"
    ]
    raise InputError("no such file", f"Check the path, or name a packaged model. {suggest(path.name, sized)}", name)


def read(content: Mapping, name: str, letter: str) -> ModelSpec:
    _check_keys(content, _KEYS)
    files.check_format(content.get("format", FORMAT), FORMAT)
    merged: dict[str, Any] = dict(content)
    if "base" in content:
        merged = text.read_yaml(find(str(content["base"]))[0]) | merged
    scales = merged.get("scales", {})
    if scales and letter and letter not in scales:
        raise InputError(f"it has no size '{letter}'", suggest(letter, scales), line=content.lines.get("scales", 0))
    row = dict(scales[letter or next(iter(scales))]) if scales else {}
    # Any other key of a size is an argument for every layer that states one of that name.
    scale = Scale(
        **{
            key: checked(key, row.pop(key), float, 0.01, 1e5)
            for key in ("depth", "width", "max_channels")
            if key in row
        }
    )

    numbers, layers = {"image": -1}, []
    for number, (entry, line) in enumerate(zip(merged["layers"], merged["layers"].lines, strict=True)):
        with blame("", line):
            arguments = {
                key: row.get(key, value) for key, value in entry.items() if key not in ("block", "from", "name")
            }
            numbers["previous"] = number - 1
            layers.append(
                make_layer(entry["block"], _sources(entry.get("from", "previous"), numbers), arguments, line, scale)
            )
            numbers[entry.get("name", "previous")] = number
    with blame("", content.lines.get("head", 0)):
        head = _head(merged["head"], numbers)
    return ModelSpec(name, tuple(layers), head, merged.get("activation", "silu"))


def read_anchors(anchors: Any) -> dict[str, Any]:
    """The fields of a HeadSpec for a yaml's anchors: a row of sizes for each level, or their number."""
    if isinstance(anchors, list):
        return {"anchors": tuple(checked("anchors", row, tuple[float, ...]) for row in anchors)}
    return {"anchor_count": round(checked("anchors", anchors, float))}


def _head(entry: Mapping, numbers: dict[str, int]) -> HeadSpec:
    _check_keys(entry, _HEAD_KEYS)
    kind = checked("kind", entry["kind"], HeadSpec.__annotations__["kind"])
    separable = checked("separable", entry.get("separable", False), bool)
    return HeadSpec(
        kind, _sources(entry["from"], numbers), separable=separable, **read_anchors(entry.get("anchors", 0))
    )


def _sources(names: str | list[str], numbers: dict[str, int]) -> tuple[int, ...]:
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in numbers:
            raise InputError(f"no earlier layer is named '{name}'", suggest(name, numbers))
    return tuple(numbers[name] for name in names)


def _check_keys(content: Mapping, known: tuple[str, ...]) -> None:
    for key in content:
        if key not in known:
            raise InputError(f"unknown key '{key}'", suggest(key, known), line=content.lines[key])
