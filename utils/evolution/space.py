"""The search space: which hyperparameters are genes, and their coordinates from 0 to 1."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from boxwright.utils.boxes import Array
from boxwright.utils.errors import InputError, blame, suggest
from boxwright.utils.options.fields import checked, describe, option, parse
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.options.train import TrainOptions
from boxwright.utils.system import files, text
from boxwright.utils.training.recipe import Recipe

FORMAT = 1
Genes = dict[str, float]


@dataclass(frozen=True)
class Range:
    low: float = option(0.0, "the lowest value")
    high: float = option(0.0, "the highest value")
    log: bool = option(False, "whether equal steps are equal ratios")

    def position(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        return (
            math.log(value / self.low, self.high / self.low)
            if self.log
            else (value - self.low) / (self.high - self.low)
        )

    def value(self, position: float) -> float:
        exact = (
            self.low * (self.high / self.low) ** position if self.log else self.low + (self.high - self.low) * position
        )
        return float(f"{exact:.5g}")


@dataclass(frozen=True)
class Space:
    ranges: dict[str, Range]
    stop_early: bool

    def encode(self, genes: Mapping[str, float]) -> Array:
        return np.array([span.position(genes[name]) for name, span in self.ranges.items()])

    def decode(self, positions: Array) -> Genes:
        return {
            name: span.value(position)
            for (name, span), position in zip(self.ranges.items(), positions.tolist(), strict=True)
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Space":
        return cls({name: Range(**span) for name, span in stored["ranges"].items()}, stored["stop_early"])


def load_space(config: TrainOptions, recipe: Recipe, head: str, class_count: int) -> Space:
    """The genes of the file that act on this run, with ranges that include the user's own values."""
    path = (
        files.find(config.search_space, "hyps") if config.search_space else files.PACKAGE / "hyps" / "search-space.yaml"
    )
    content, keys = text.read_yaml(path), ("format", "stop_early", "genes")
    numeric = {name: about for name, (hint, _, about) in describe(Hyp).items() if hint is float}
    with blame(path):
        files.check_format(content.get("format", FORMAT), FORMAT)
        if unknown := [key for key in content if key not in keys]:
            raise InputError(f"unknown key '{unknown[0]}'", suggest(unknown[0], keys), line=content.lines[unknown[0]])
        genes, ranges = content.get("genes"), {}
        if not isinstance(genes, text.Mapping):
            raise InputError("it has no 'genes'", "Start from a copy of hyps/search-space.yaml.")
        for name, entry in genes.items():
            with blame(path, genes.lines[name]):
                if name not in numeric:
                    raise InputError(f"'{name}' is no hyp key that takes a fraction", suggest(name, numeric))
                span = Range(**parse(Range, entry if isinstance(entry, dict) else {}))
                if not numeric[name].low <= span.low < span.high <= numeric[name].high or (span.log and span.low <= 0):
                    raise InputError(
                        f"the range of {name} is empty, or more than the key allows",
                        "Write {low: X, high: Y}, with X above 0 for 'log'.",
                    )
            own = getattr(recipe.hyp, name)
            ranges[name] = Range(
                min(span.low, own or span.low) if span.log else min(span.low, own), max(span.high, own), span.log
            )
        idle = _idle_genes(ranges, config, recipe, class_count) | {
            name for name in ranges if numeric[name].group not in ("", head)
        }
        if not ranges.keys() - idle:
            raise InputError("none of its genes acts on this model and run", "Add some that do, such as lr0.")
        return Space(
            {name: span for name, span in ranges.items() if name not in idle},
            checked("stop_early", content.get("stop_early", False), bool),
        )


def _idle_genes(ranges: dict[str, Range], config: TrainOptions, recipe: Recipe, class_count: int) -> set[str]:
    def ends(name: str) -> list[Recipe]:
        values: list[Any] = [ranges[name].low, ranges[name].high] if name in ranges else [getattr(recipe.hyp, name)]
        return [dataclasses.replace(recipe, hyp=dataclasses.replace(recipe.hyp, **{name: value})) for value in values]

    warmups = {plan.warmup_batches for plan in ends("warmup_epochs")}
    has_mosaic = not config.rect and recipe.mosaic_epochs > 0
    conditions = {
        "iou_t copy_paste": False,
        "cls cls_pw": class_count > 1,
        "anchors": not config.noautoanchor,
        "mosaic": has_mosaic,
        "mixup": has_mosaic and any(plan.hyp.mosaic for plan in ends("mosaic")),
        "warmup_epochs": len(warmups) > 1,
        "warmup_momentum warmup_bias_lr": max(warmups) > 0,
        "lrf": recipe.epochs > 1 or recipe.hyp.fit_to_run,
    }
    return {name for names, acts in conditions.items() if not acts for name in names.split()}
