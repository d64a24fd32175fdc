"""Files of options that Ultralytics or YOLOv5 wrote, such as a run's args.yaml or opt.yaml."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxwright.utils.errors import InputError
from boxwright.utils.options import keys
from boxwright.utils.options.fields import describe, parse, spellings
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.options.translation import Translation, is_key, names_for, normal, retired_remedy
from boxwright.utils.system import console, text

_OF_THEIR_LAUNCH = ("mode", "resume", "exist_ok", "save_dir", "local_rank", "ndjson_console", "ndjson_file")
_MARKS_OF_YOLOV5 = {"quad", "bucket", "artifact_alias"}
_OF_NMS = {"conf", "iou", "max_det"}  # every run has them, and an export uses them only with nms
_SECTIONS_OF_A_MODEL = {"head", "layers"}
# Ultralytics writes these into args.yaml even where optimizer=auto has chosen others.
_UNUSED_BY_AUTO = {"lr0": "0.01", "momentum": "0.937", "warmup_bias_lr": "0.1"}


@dataclass(frozen=True)
class PeerFile:
    """A yaml file of keys that is in no format of ours."""

    path: Path
    content: text.Mapping

    @property
    def is_yolov5(self) -> bool:
        return bool(self.content.keys() & _MARKS_OF_YOLOV5)

    @property
    def title(self) -> str:
        return f"{self.path} holds options of {'YOLOv5' if self.is_yolov5 else 'Ultralytics'}"

    def translated(self, kind: type, overridden: Collection[str] = ()) -> Translation:
        """What the file sets for a command. Such a file lists the keys of every command, so others' are left out."""
        if "plugin" in self.content:
            raise InputError("a stored file never causes code to run", "Remove plugin, and give --plugin.", self.path)
        has_nms = keys.command_of(kind) != "export" or "nms" in overridden or not keys.is_off(self.content.get("nms"))
        taken = set(names_for(kind)) - (set() if has_nms else _OF_NMS)
        values, left_out = text.Mapping(), []
        for key, value in self._chosen().items():
            is_for_others = is_key(kind, key) and key not in taken
            asks_for_retired = retired_remedy(kind, key) and keys.word(value) == "true"
            if is_for_others and not asks_for_retired:
                left_out.append(key)
            elif key not in overridden:
                values.put(key, value, self.content.lines.get(key, 0))
        if not self.is_yolov5:
            values["mode"] = keys.command_of(kind)  # which marks the spelling as Ultralytics'
        translation = Translation(kind, values, self.path)
        unused = f" Left out, as not for {keys.command_of(kind)}: {console.listing(left_out)}." if left_out else ""
        translation.notes.insert(0, f"{self.title}, which are used.{unused}")
        if unused_by_auto := self._unused_by_auto():
            translation.notes.append(f"optimizer=auto leaves {', '.join(unused_by_auto)} to the recipe.")
        return translation

    def hyp_values(self, train_options: type) -> tuple[dict[str, Any], list[str]]:
        """The hyperparameters alone, and the notes on them."""
        opening = f"{self.title}. Its hyperparameters are used; for the rest too, give it as --options."
        if self.is_yolov5:
            nested = self.content.get("hyp")
            if not isinstance(nested, dict):
                raise InputError("it is YOLOv5's opt.yaml", "Give the hyp.yaml beside it, or --options.", self.path)
            return parse(Hyp, nested, self.path), [opening]
        hyp_keys = {*describe(Hyp), "task", "dfl", "nbs", "bgr", "cutmix"}
        part = text.Mapping()
        for key, value in self.content.items():
            if key in hyp_keys or not is_key(train_options, key):
                part.put(key, value, self.content.lines[key])
        translation = PeerFile(self.path, part).translated(train_options)
        return translation.hyp | translation.own, [opening, *translation.notes[1:]]

    def _chosen(self) -> dict[str, Any]:
        """The values that somebody may have chosen for a run."""
        skipped = {*_OF_THEIR_LAUNCH, *self._unused_by_auto()}
        if not self.is_yolov5 and "model" in self.content:
            skipped.add("cfg")  # the file of options that their run was started with
        # Older releases write `nms: false` and `augment: false` for every run, where they mean nothing.
        skipped |= {key for key in ("nms", "augment") if keys.is_off(self.content.get(key))}
        return {key: value for key, value in self.content.items() if key not in skipped and value not in text.EMPTY}

    def _unused_by_auto(self) -> list[str]:
        if keys.word(self.content.get("optimizer")) != "auto":
            return []
        return [key for key, usual in _UNUSED_BY_AUTO.items() if self.content.get(key) == usual]


def take_options_file(kind: type, values: Mapping[str, Any]) -> tuple[Mapping[str, Any], PeerFile | None]:
    """The peer's file that `options` or `cfg` names, if any, and the values without that key."""
    has_options = "options" in spellings(kind)
    rest = dict(values)
    is_cfg = _holds_options(kind, rest.get("cfg"))
    if is_cfg and rest.get("options"):
        raise InputError("cfg and options both name a file of options", "Give one of them.")
    name = rest.get("cfg") if is_cfg else rest.get("options") if has_options else None
    path = _existing(name)
    if path is None:
        return values, None
    del rest["cfg" if is_cfg else "options"]
    content = text.read_yaml(path)
    is_ours = _has_format_number(content) or (not is_cfg and all(normal(key) in spellings(kind) for key in content))
    if is_ours:
        return rest | {"options": name} if has_options else values, None
    return rest, PeerFile(path, content)


def as_hyp_file(content: Mapping[str, Any], path: Path, train_options: type) -> PeerFile | None:
    """The file of --hyp, if it is a peer's file of options and not a hyp file."""
    if not isinstance(content, text.Mapping) or _has_format_number(content) or "base" in content:
        return None
    ours = {*describe(Hyp), *spellings(train_options)}
    has_their_keys = any(key not in ours and is_key(train_options, key) for key in content)
    return PeerFile(path, content) if has_their_keys else None


def _holds_options(kind: type, cfg: object) -> bool:
    """Whether `cfg` is meant as in Ultralytics, and not as a model."""
    path = _existing(cfg)
    if path is None or path.suffix.lower() not in (".yaml", ".yml"):
        return False
    names = text.read_yaml(path).keys() - {"format", "backbone", "anchors"}  # a model has these too
    return not names & _SECTIONS_OF_A_MODEL and any(is_key(kind, name) for name in names)


def _existing(name: Any) -> Path | None:
    path = os.path.expanduser(name) if isinstance(name, str | os.PathLike) else ""
    return Path(path) if os.path.isfile(path) else None


def _has_format_number(content: Mapping[str, Any]) -> bool:
    return str(content.get("format", ""))[:1].isdecimal()
