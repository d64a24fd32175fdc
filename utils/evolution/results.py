"""What a search shows of its history: `evolve.csv`, `hyp_evolve.yaml`, `evolve.png` and a line a trial."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.evaluation.metrics import METRIC_COLUMNS
from boxwright.utils.evolution import planning
from boxwright.utils.evolution.history import History, Job, Result
from boxwright.utils.evolution.space import Space
from boxwright.utils.options.hyp import Hyp, write_hyp
from boxwright.utils.options.train import TrainOptions
from boxwright.utils.report import plots, tables
from boxwright.utils.system import console

_PANELS_A_ROW = 6


def write_tables(folder: Path, history: History, space: Space, hyp: Hyp, config: TrainOptions) -> None:
    columns = list(METRIC_COLUMNS.values())

    def row(job: Job, result: Result) -> list[Any]:
        return [
            result.status,
            result.epochs,
            result.fitness,
            *map(result.metrics.get, columns),
            *map(job.genes.get, space.ranges),
        ]

    header = ["status", "epochs", "fitness", *columns, *space.ranges]
    ended = [(history.jobs[key], history.results[key]) for key in sorted(history.results)]
    tables.refresh_csv(
        folder / "evolve.csv",
        ["trial", *header],
        ([job.trial, *row(job, result)] for job, result in ended if not job.repeat),
    )
    if any(job.repeat for job, _ in ended):
        tables.refresh_csv(
            folder / "confirm.csv",
            ["trial", "seed", *header],
            ([job.trial, job.seed, *row(job, result)] for job, result in ended if job.repeat),
        )
    if recommended := planning.recommend(history):
        genes: dict[str, Any] = recommended.job.genes
        comment = f"The best of {console.count(len(history.trials), 'trial')}, for --hyp.\n{recommended.verdict}"
        write_hyp(
            folder / "hyp_evolve.yaml",
            dataclasses.replace(hyp, **genes),
            comment,
            found_with={"epochs": config.epochs, "fraction": config.fraction},
        )


def draw(path: Path, history: History, space: Space) -> None:
    """Fitness over time, and against each gene. The genes share one pair of axes, which is far faster to draw."""
    scored = [(order, job, result) for order, (job, result) in enumerate(history.trials) if result.fitness is not None]
    if not scored:
        return
    orders, fitness = np.array([(order, result.fitness) for order, _, result in scored]).T
    whole = np.array([result.status == "finished" for *_, result in scored])
    positions = np.array([space.encode(job.genes) for _, job, _ in scored])
    best = int(np.where(whole, fitness, -1).argmax())
    rows = math.ceil(len(space.ranges) / _PANELS_A_ROW)
    with plots.figure(path, 2, 1, (12, 3 + 1.8 * rows)) as (over_time, by_gene):
        over_time.figure.set_layout_engine("none")
        split = 1.8 * rows / (3 + 1.8 * rows)
        over_time.set_position((0.06, split + 0.22 * (1 - split), 0.92, 0.68 * (1 - split)))
        over_time.step(orders, np.maximum.accumulate(fitness * whole), "C3", where="post", label="best so far")
        over_time.plot(orders[whole], fitness[whole], "C0.", label="finished")
        if space.stop_early:
            over_time.plot(orders[~whole], fitness[~whole], ".", color="0.7", label="stopped early")
        over_time.set(xlabel="trials, in the order in which they ended", ylabel="fitness")
        over_time.locator_params("x", integer=True, min_n_ticks=1)
        over_time.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 0.98), borderpad=0, ncols=3)

        panel_rows, lefts = np.divmod(np.arange(len(space.ranges)), _PANELS_A_ROW)
        bottoms = -1.0 * panel_rows
        xs = lefts + 0.85 * positions
        ys = bottoms + 0.65 * ((fitness - fitness.min()) / (np.ptp(fitness) or 1))[:, None] + 0.03
        by_gene.plot(xs[~whole].ravel(), ys[~whole].ravel(), ".", color="0.7", ms=3)
        by_gene.plot(xs[whole].ravel(), ys[whole].ravel(), "C0.", ms=4)
        by_gene.plot(xs[best], ys[best], "C3+", ms=10)
        by_gene.hlines(bottoms, lefts, lefts + 0.85, "0.3", lw=0.8)
        for (name, span), left, bottom in zip(space.ranges.items(), lefts, bottoms, strict=True):
            by_gene.text(left, bottom + 0.75, f"{name} = {scored[best][1].genes[name]:.3g}", size=8)
            by_gene.text(
                left + 0.425,
                bottom - 0.1,
                f"{span.low:g} to {span.high:g}{', log' if span.log else ''}",
                size=7,
                ha="center",
                color="0.3",
            )
        by_gene.set(position=(0.02, 0, 0.98, split), xlim=(-0.1, _PANELS_A_ROW), ylim=(0.8 - rows, 0.9))
        by_gene.set_axis_off()


def line(job: Job, result: Result, history: History) -> str:
    """How a training went, the best so far, and the time that is left."""
    title = (
        f"Retraining trial {job.trial} on seed {job.seed}"
        if job.repeat
        else f"Trial {job.trial} ({len(history.trials)}/{history.target})"
    )
    if result.fitness is not None:
        outcome = f"fitness {result.fitness:.4f}"
    else:  # a verdict begins with its cause, and a traceback ends with it
        outcome = result.error.split("\n")[0 if result.status == "diverged" else -1]
    parts = [
        f"{title}: {result.status.replace('_', ' ')} after {console.count(result.epochs, 'epoch')}, "
        f"{outcome.rstrip('.')}"
    ]
    best, best_result = planning.ranked(history)[0]
    if best_result.status == "finished":
        parts.append(f"Best {best_result.fitness:.4f} (trial {best.trial})")
    remaining = max(history.target + planning.retrainings(history) - len(history.results), 0)
    at_once = len(history.jobs) - len(history.results) + 1
    usual = sum(result.seconds for result in history.results.values()) / len(history.results)
    return ". ".join([*parts, f"{console.duration(usual * remaining / at_once)} left"])
