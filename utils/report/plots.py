"""Plots. They use matplotlib's Figure directly, since pyplot would open a window toolkit where there is a display."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.boxes import Array, to_centres
from boxwright.utils.data.split import Split
from boxwright.utils.evaluation.metrics import CONFIDENCES, RECALLS, Metrics
from boxwright.utils.evaluation.mistakes import MISTAKE_CONFIDENCE
from boxwright.utils.report.drawing import colour
from boxwright.utils.report.fonts import font_for, legible
from boxwright.utils.system import files

MOST_CLASSES = 30  # that are named in one plot
_MOST_NAME = 24  # characters
_MOST_MARKERS = 50  # epochs that are drawn as dots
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
        "text.parse_math": False,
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


def labels(path: Path, split: Split, boxes_per_class: Mapping[str, int], image_size: int) -> None:
    """How many boxes each class has, where they lie and how large they are."""
    names, counts = list(boxes_per_class), list(boxes_per_class.values())
    shown = sorted(range(len(names)), key=lambda number: -counts[number])[:MOST_CLASSES]
    shown_names = [names[number] for number in shown]
    corners, image_sizes = split.sample_boxes(_MOST_POINTS)
    boxes = to_centres(corners)
    centres = boxes[:, :2] / image_sizes
    sizes = boxes[:, 2:] * image_size / image_sizes.max(1, keepdims=True)

    with figure(path, 1, 3, (13, 4.5), shown_names) as (by_class, by_place, by_size):
        colours = [class_colour(number) for number in shown]
        bars = by_class.barh(range(len(shown)), [counts[number] for number in shown], color=colours)
        by_class.bar_label(bars, padding=2, fontsize=7)
        by_class.set_yticks(range(len(shown)), map(short_name, shown_names))
        scope = f" (the {len(shown)} most common)" if len(shown) < len(names) else ""
        by_class.set(title=f"boxes a class{scope}")
        by_class.invert_yaxis()

        by_place.hist2d(*centres.T, bins=32, range=[[0, 1], [0, 1]], cmap="Blues")
        by_place.set(title="centres", xlabel="x", ylabel="y", ylim=(1, 0), aspect="equal")

        opacity = np.clip(300 / max(len(sizes), 1), 0.05, 1)  # the more points, the fainter each
        by_size.scatter(*sizes.T, s=4, alpha=opacity, linewidths=0)
        by_size.set(title=f"sizes at {image_size} px", xlabel="width", ylabel="height", xlim=(0, None), ylim=(0, None))


def curves(folder: Path, metrics: Metrics) -> None:
    """Precision against recall, and precision, recall and F1 against confidence, at IoU 0.5."""
    by_confidence = metrics.curves()
    plots: list[tuple[str, str, str, Array, Array]] = [
        ("PR", "recall", "precision", RECALLS, metrics.precision_by_recall)
    ]
    plots += [
        (stem, "confidence", key, CONFIDENCES, by_confidence[key.lower()])
        for stem, key in (("F1", "F1"), ("P", "precision"), ("R", "recall"))
    ]
    present = np.flatnonzero(metrics.truths).tolist()
    named = len(present) <= 20
    for stem, x_label, y_label, x, values in plots:
        with figure(folder / f"{stem}_curve.png", 1, 1, (8, 5), metrics.names if named else ()) as (axes,):
            lines = [
                axes.plot(x, values[number], lw=1, color=class_colour(number) if named else "0.8")[0]
                for number in present[:200]
            ]
            mean = values[present].mean(0)
            (overall,) = axes.plot(x, mean, lw=2.5, color="black")
            note = {"PR": f": mAP50 {mean.mean():.3f}", "F1": f": {mean.max():.2f} at {x[mean.argmax()]:.3f}"}.get(
                stem, ""
            )
            titles = (
                [
                    short_name(metrics.names[number]) + (f": {values[number].mean():.3f}" if stem == "PR" else "")
                    for number in present
                ]
                if named
                else []
            )
            axes.legend(
                [overall, *lines[: len(titles)]],
                [f"all classes{note}", *titles],
                loc="upper left",
                bbox_to_anchor=(1, 1),
                frameon=False,
            )
            axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1), ylim=(0, 1.02))


def confusion(path: Path, metrics: Metrics) -> None:
    shown = [*sorted(np.argsort(-metrics.truths, kind="stable")[:MOST_CLASSES].tolist()), -1]
    counts = np.array([[metrics.confusion[true, predicted] for true in shown] for predicted in shown])
    shares = counts / np.maximum(counts.sum(0), 1)
    names = [metrics.names[number] for number in shown[:-1]]
    side = 4.5 + 0.2 * len(shown)
    with figure(path, 1, 1, (side + 1, side), names) as (axes,):
        axes.figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the column")
        for row, column in zip(*counts.nonzero(), strict=True):
            axes.text(
                column,
                row,
                counts[row, column],
                ha="center",
                va="center",
                fontsize=8,
                color="white" if shares[row, column] > 0.5 else "black",
            )
        ticks = [*map(short_name, names), "background"]
        axes.set_xticks(range(len(shown)), ticks, rotation=45, ha="right")
        axes.set_yticks(range(len(shown)), ticks)
        scope = f", the {len(names)} most common classes" if len(names) < len(metrics.names) else ""
        axes.set(
            xlabel="true", ylabel="predicted", title=f"boxes at confidence {MISTAKE_CONFIDENCE} and IoU 0.5{scope}"
        )


def short_name(name: str) -> str:
    text = legible(name)
    return text if len(text) <= _MOST_NAME else text[: _MOST_NAME - 3] + "..."


def class_colour(number: int) -> tuple[float, ...]:
    return tuple(0.85 * channel / 255 for channel in colour(number))
