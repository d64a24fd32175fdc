"""The lines that tell of training as it goes."""

from collections.abc import Mapping

from .. import console
from .validation import number


def losses(values: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {'n/a' if value is None else f'{value:.4f}'}" for name, value in values.items())


def epoch_line(row: Mapping[str, float | None], epochs: int, is_best: bool) -> str:
    done, seconds = int(row["epoch"] or 0) + 1, row["time"] or 0
    terms = {
        key.removeprefix("train/").removesuffix("_loss"): value
        for key, value in row.items()
        if key.startswith("train/")
    }
    parts = [f"Epoch {done:>{len(str(epochs))}}/{epochs}", losses(terms)]
    if any(value is not None for key, value in row.items() if key.startswith("val/")):
        parts.append(
            f"mAP50 {number(row['metrics/mAP_0.5'])}  mAP50-95 "
            f"{number(row['metrics/mAP_0.5:0.95'])}{'*' if is_best else ' '}"
        )
    parts.append(f"{console.duration(seconds)}, {console.duration(seconds / done * (epochs - done))} left")
    if row["skipped_steps"]:
        parts.append(f"{console.count(int(row['skipped_steps']), 'step')} skipped")
    return "  ".join(parts)
