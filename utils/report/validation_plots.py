"""The plots of a validation: curves by confidence, and the confusion matrix. They show what detect.py does."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxwright.utils.boxes import Array
from boxwright.utils.evaluation.confidence import CONFIDENCES
from boxwright.utils.evaluation.mistakes import BACKGROUND, MATCH_IOU, Mistakes
from boxwright.utils.report.plots import MOST_CLASSES, class_colour, figure, short_name

_MOST_NAMED_LINES = 20
_MOST_LINES = 200


class _Lines(NamedTuple):
    """One axis of a plot."""

    title: str
    by_class: Array  # (classes, CONFIDENCES)
    overall: Array  # (CONFIDENCES,)


def unlike_any_class(label: str, names: Collection[str]) -> str:
    """One of our own labels, such as `all`, in brackets if the user has a class of that name."""
    while label in names:
        label = f"({label})"
    return label


def curves(folder: Path, mistakes: Mistakes) -> None:
    """Precision against recall, and precision, recall and F1 against confidence."""
    counts = mistakes.counts.labelled()
    pooled = mistakes.counts.pooled()
    confidence = _Lines("confidence", np.broadcast_to(CONFIDENCES, counts.true.shape), CONFIDENCES)
    precision = _Lines("precision", counts.precision(), pooled.precision()[0])
    recall = _Lines("recall", counts.recall(), pooled.recall()[0])
    f1 = _Lines("F1", counts.f1(), counts.f1().mean(0))
    _curve(folder / "PR_curve.png", mistakes, recall, precision, "all")
    _curve(folder / "P_curve.png", mistakes, confidence, precision, "all")
    _curve(folder / "R_curve.png", mistakes, confidence, recall, "all")
    _curve(folder / "F1_curve.png", mistakes, confidence, f1, "mean")


def _curve(path: Path, mistakes: Mistakes, x: _Lines, y: _Lines, overall_name: str) -> None:
    """A thin line for each class that has labels, a thick one over them, and a dot at the advised confidence."""
    classes = mistakes.counts.labelled().classes.tolist()
    best = mistakes.counts.best()
    names = [mistakes.names[number] for number in classes] if len(classes) <= _MOST_NAMED_LINES else []
    with figure(path, 1, 1, (8, 5), names) as (axes,):
        class_lines = []
        for row, number in enumerate(classes[:_MOST_LINES]):
            colour = class_colour(number) if names else "0.8"
            class_lines += axes.plot(x.by_class[row], y.by_class[row], linewidth=1, color=colour)
        (overall,) = axes.plot(x.overall, y.overall, linewidth=2.5, color="black")
        (dot,) = axes.plot(x.overall[best], y.overall[best], "o", color="black", markerfacecolor="white", clip_on=False)

        handles = [overall, dot, *class_lines[: len(names)]]
        labels = [unlike_any_class(overall_name, names), f"confidence {CONFIDENCES[best]:g}", *map(short_name, names)]
        # The texts are set afterwards, since some versions of matplotlib drop a label that starts with an underscore.
        legend = axes.legend(handles, ["-"] * len(handles), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
        title = f"boxes of detect.py, matched at IoU {MATCH_IOU}"
        axes.set(title=title, xlabel=x.title, ylabel=y.title, xlim=(0, 1), ylim=(0, 1.02))


def confusion(path: Path, mistakes: Mistakes) -> None:
    names, counts = _confusion_table(mistakes)
    shares = counts / np.maximum(counts.sum(0), 1)
    side = 4.5 + 0.2 * len(names)
    with figure(path, 1, 1, (side + 1, side), names) as (axes,):
        axes.figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the column")
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=8, color=colour)
        ticks = [short_name(name) for name in names]
        axes.set_xticks(range(len(ticks)), ticks, rotation=45, ha="right")
        axes.set_yticks(range(len(ticks)), ticks)
        title = f"boxes of detect.py at confidence {mistakes.confidence:g}, matched at IoU {MATCH_IOU}"
        axes.set(xlabel="true", ylabel="predicted", title=title)


def _confusion_table(mistakes: Mistakes) -> tuple[Sequence[str], Array]:
    """The names along each side, and (predicted, true) counts. The rarest classes share one row and one column."""
    boxes: Counter[int] = Counter()
    for pair, count in sorted(mistakes.confusion.items()):
        for number in set(pair) - {BACKGROUND}:
            boxes[number] += count
    shown = sorted(number for number, _ in boxes.most_common(MOST_CLASSES))
    names = [mistakes.names[number] for number in shown]
    places = {number: place for place, number in enumerate(shown)}
    other = len(names)
    if len(shown) < len(boxes):
        names.append(unlike_any_class("other classes", names))
    places[BACKGROUND] = len(names)
    names.append(unlike_any_class("background", names))

    counts = np.zeros((len(names), len(names)), np.int64)
    for (true_class, predicted), count in mistakes.confusion.items():
        counts[places.get(predicted, other), places.get(true_class, other)] += count
    return names, counts
