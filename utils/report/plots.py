"""Plots. They use matplotlib's Figure directly, since pyplot would open a window toolkit where there is a display."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.boxes import to_centres
from boxwright.utils.data.split import Split
from boxwright.utils.framing import Framing
from boxwright.utils.report.drawing import colour
from boxwright.utils.report.fonts import font_for, legible
from boxwright.utils.system import files

MOST_CLASSES = 30  # that are named in one plot
_MOST_NAME = 24  # characters
_MOST_MARKERS = 50  # epochs that are drawn as dots
_LEAST_BARS = 5  # that a chart has room for, so that one alone does not fill it
_MOST_POINTS = 20_000  # boxes in a scatter plot


@contextmanager
def figure(
    path: Path, rows: int, columns: int, size: tuple[float, float], texts: Sequence[str] = ()
) -> Iterator[list[Any]]:
    """A grid of axes that is saved at the end of the block. `texts` are the user's, and need fonts."""
    import matplotlib
    from matplotlib import font_manager
    from matplotlib.figure import Figure

    fonts = sorted({font for text in texts if not text.isascii() and (font := font_for(text))})
    for font in fonts:
        font_manager.fontManager.addfont(font)
    families = ["DejaVu Sans", *(font_manager.get_font(font).family_name for font in fonts)]
    style: Any = {
        "font.family": families,
        "font.size": 9,
        "text.parse_math": False,  # a name is text, whatever dollars it has and whatever the user's matplotlibrc says
        "text.usetex": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.rc_context(style):
        canvas = Figure(size, dpi=120, layout="constrained")
        yield list(canvas.subplots(rows, columns, squeeze=False).flat)
        with files.atomic(path, sync=False) as file:
            canvas.savefig(file, format=path.suffix[1:])


def results(path: Path, rows: Sequence[Mapping[str, float | None]]) -> None:
    """Each loss and metric by epoch."""
    panels: dict[str, list[str]] = {}  # the columns of results.csv in each panel, by its title
    for key in rows[0]:
        if key.startswith("train/"):
            term = key.removeprefix("train/")
            panels[term] = [key, f"val/{term}"]
    panels["learning rate"] = ["x/lr1"]
    panels |= {key.removeprefix("metrics/"): [key] for key in rows[0] if key.startswith("metrics/")}

    with figure(path, 2, math.ceil(len(panels) / 2), (12, 5.5)) as grid:
        for axes, (title, keys) in zip(grid, panels.items(), strict=False):
            for key in keys:
                known = [row for row in rows if row[key] is not None]
                epochs = [row["epoch"] for row in known]
                marker = "." if len(known) < _MOST_MARKERS else ""
                axes.plot(epochs, [row[key] for row in known], marker=marker, label=key.partition("/")[0])
            axes.set(title=title, xlabel="epoch")
            axes.locator_params("x", integer=True, min_n_ticks=1)
            if len(keys) > 1:
                axes.legend(frameon=False)


def labels(path: Path, split: Split, boxes_per_class: Mapping[str, int], framing: Framing) -> None:
    """How many boxes each class has, where they lie and how large they are."""
    names, counts = list(boxes_per_class), list(boxes_per_class.values())
    shown = sorted(range(len(names)), key=lambda number: -counts[number])[:MOST_CLASSES]
    shown_names = [names[number] for number in shown]
    corners, image_sizes = split.sample_boxes(_MOST_POINTS)
    boxes = to_centres(corners)
    centres = boxes[:, :2] / image_sizes
    sizes = boxes[:, 2:] * framing.scales(image_sizes)

    with figure(path, 1, 3, (13, 4.5), shown_names) as (by_class, by_place, by_size):
        colours = [class_colour(number) for number in shown]
        bars = by_class.barh(range(len(shown)), [counts[number] for number in shown], color=colours)
        by_class.bar_label(bars, padding=2, fontsize=7)
        by_class.set_yticks(range(len(shown)), map(short_name, shown_names))
        scope = f" (the {len(shown)} most common)" if len(shown) < len(names) else ""
        by_class.set(title=f"boxes a class{scope}", ylim=(max(len(shown), _LEAST_BARS), -1))

        by_place.hist2d(*centres.T, bins=32, range=[[0, 1], [0, 1]], cmap="Blues")
        by_place.set(title="centres", xlabel="x", ylabel="y", ylim=(1, 0), aspect="equal")

        opacity = np.clip(300 / max(len(sizes), 1), 0.05, 1)  # the more points, the fainter each
        by_size.scatter(*sizes.T, s=4, alpha=opacity, linewidths=0)
        by_size.set(title=f"sizes at {framing}", xlabel="width", ylabel="height", xlim=(0, None), ylim=(0, None))


def short_name(name: str) -> str:
    """A class's name as a plot shows it. Long names often differ only at their ends, so the middle is cut."""
    text = legible(name)
    kept = (_MOST_NAME - len("...")) // 2
    return text if len(text) <= _MOST_NAME else f"{text[:kept]}...{text[-kept:]}"


def class_colour(number: int) -> tuple[float, ...]:
    return tuple(0.85 * channel / 255 for channel in colour(number))
