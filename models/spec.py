"""ModelSpec, the one description of an architecture, which every model format is read into."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from boxwright.models.blocks import ACTIVATIONS, BLOCKS
from boxwright.utils.errors import InputError, suggest
from boxwright.utils.options.fields import checked

MAX_LAYERS = 1000
MAX_LEVELS = 5
MAX_ANCHORS = 32
# The lowest and highest value of each numeric argument. Any other is a size in pixels, or a small count.
_LIMITS = {
    "channels": (1, 16384),
    "groups": (1, 16384),
    "repeats": (1, 64),
    "expansion": (0.01, 8),
    "probability": (0, 0.99),
    "factor": (1, 8),
} | dict.fromkeys(("padding", "extra", "sides", "group"), (0, 64))
_SMALL = (1, 64)


@dataclass(frozen=True)
class Layer:
    block: str  # a key of BLOCKS
    sources: tuple[int, ...]  # earlier layers; -1 is the image
    arguments: dict[str, Any]
    copies: int = 1  # of the block, in a chain
    activations: dict[str, str] = field(default_factory=dict)  # those that differ from the model's, by module path
    line: int = field(default=0, compare=False, repr=False)


@dataclass(frozen=True)
class HeadSpec:
    kind: Literal["anchor", "anchor_free"]
    sources: tuple[int, ...]  # a layer for each level
    # The anchor head. By level: anchors as (width, height, width, ...) in pixels, or only their number.
    anchors: tuple[tuple[float, ...], ...] = ()
    anchor_count: int = 0
    # By level, how far a centre reaches in cells and whether sizes are exponential. Empty means YOLOv5's 2, and no.
    centre_ranges: tuple[float, ...] = ()
    exponential: tuple[bool, ...] = ()
    # The anchor-free head. A class branch of width 0 gets the one that suits the class count.
    separable: bool = False
    class_width: int = 0

    def __post_init__(self) -> None:
        if not 1 <= len(self.sources) <= MAX_LEVELS:
            raise InputError(f"the head has {len(self.sources)} levels", f"Give it 1 to {MAX_LEVELS}.")
        rows_fit = len(self.anchors) == len(self.sources) and all(
            len(row) % 2 == 0 and 1 <= len(row) // 2 <= MAX_ANCHORS and all(0 < side < 1e5 for side in row)
            for row in self.anchors
        )
        if self.kind == "anchor" and not (rows_fit if self.anchors else 1 <= self.anchor_count <= MAX_ANCHORS):
            remedy = f"Give each level 1 to {MAX_ANCHORS} pairs of width and height, or give their number."
            raise InputError(f"the anchors do not fit the head's {len(self.sources)} levels", remedy)


@dataclass(frozen=True)
class ModelSpec:
    name: str = field(compare=False)
    layers: tuple[Layer, ...]
    head: HeadSpec
    activation: str = "silu"
    norm_eps: float = 1e-3

    def __post_init__(self) -> None:
        if len(self.layers) > MAX_LAYERS:
            raise InputError(f"it has more than the limit of {MAX_LAYERS} layers", "Make it smaller.")
        readers = [(layer.sources, layer.line) for layer in self.layers] + [(self.head.sources, 0)]
        for number, (sources, line) in enumerate(readers):
            if not sources or not all(-1 <= source < number for source in sources):
                raise InputError(
                    f"layer {number} takes its input from {list(sources)}", "Name earlier layers only.", line=line
                )
        named = [(name, layer.line) for layer in self.layers for name in layer.activations.values()]
        for name, line in [(self.activation, 0), *named]:
            if (key := name.partition(" ")[0]) not in ACTIVATIONS:
                raise InputError(f"unknown activation '{key}'", suggest(key, ACTIVATIONS), line=line)

    def with_head(self, **changes: Any) -> "ModelSpec":
        return dataclasses.replace(self, head=dataclasses.replace(self.head, **changes))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ModelSpec":
        layers = tuple(Layer(**layer) for layer in stored["layers"])
        return cls(**{**stored, "layers": layers, "head": HeadSpec(**stored["head"])})


@dataclass(frozen=True)
class Scale:
    """What makes one size of a family."""

    depth: float = 1
    width: float = 1
    max_channels: float = math.inf

    def repeats(self, count: int) -> int:
        return max(round(count * self.depth), 1) if count > 1 else count

    def channels(self, count: int) -> int:
        return math.ceil(min(count, self.max_channels) * self.width / 8) * 8


def make_layer(
    block: str, sources: tuple[int, ...], arguments: Mapping[str, Any], line: int, scale: Scale | None = None
) -> Layer:
    """A layer from arguments that may still be text. `repeats` on a block that has none chains copies of it."""
    if block not in BLOCKS:
        raise InputError(f"unknown block '{block}'", suggest(block, BLOCKS))
    _, *parameters = inspect.signature(BLOCKS[block]).parameters.values()
    hints = {"repeats": int} | {parameter.name: parameter.annotation for parameter in parameters}
    values = {}
    for name, value in arguments.items():
        if name not in hints:
            raise InputError(f"{block} has no argument '{name}'", suggest(name, hints))
        values[name] = checked(name, value, hints[name])
    if missing := [p.name for p in parameters if p.default is p.empty and p.name not in values]:
        raise InputError(f"{block} needs '{missing[0]}'", "Add it.")
    if scale:
        values |= {name: getattr(scale, name)(values[name]) for name in ("repeats", "channels") if name in values}
    for name, value in values.items():
        if not isinstance(value, bool | str):
            checked(name, value, hints[name], *_LIMITS.get(name, _SMALL))
    copies = 1 if any(parameter.name == "repeats" for parameter in parameters) else values.pop("repeats", 1)
    return Layer(block, sources, values, copies, line=line)
