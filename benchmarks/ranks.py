"""An epoch on 1 and on 2 ranks of one thread, what the guard adds to a step, and what a step would ask of a GPU."""

import argparse
import itertools
import os
import statistics
import timeit

import common
import numpy as np
import torch
from census import Census
from helpers import finish, rows, start, torchrun

from boxwright import models, utils
from boxwright.utils import data, training
from boxwright.utils.training import checkpoint, guard, norms

OPTIONS = {"data": common.SHARED / "data" / "bccd", "imgsz": 320, "batch": 32, "noplots": True, "device": "cpu"}
SETUPS = [(1, 1), (2, 1), (1, 2)]  # ranks, and runs side by side: two unrelated runs show what the machine allows
TURNS = 2  # the setups alternate, since a shared machine changes speed from minute to minute
CPU, RATES = torch.device("cpu"), training.recipe.Rates(0.001, 0.001, 0.9)


def epoch_seconds(ranks, copies, turn, length):
    """Each epoch after the first, of the default model and recipe, with its validation and checkpoint."""
    names, env = [f"{ranks}-{copies}-{turn}-{copy}" for copy in range(copies)], {"OMP_NUM_THREADS": "1"}
    for process in [start(launcher=torchrun(ranks), env=env, **OPTIONS, **length, name=name) for name in names]:
        finish(process)
    return np.diff([float(row["time"]) for row in rows(f"runs/train/{names[0]}/results.csv")])


def median_seconds(function, count=7):
    return statistics.median(timeit.repeat(function, number=1, repeat=count))


def make_step(cfg, hyp):
    """A step and its model, with a batch of 8 at 128 px: the shortest that users run."""
    model = models.Detector(models.read_spec(cfg), "abc").to(memory_format=torch.channels_last)
    optimizer = training.Optimizer(model, training.Recipe(hyp, 1, 8, 8), model.outer_kernels())
    parts = training.network.Network(model), models.build_loss(model, hyp), optimizer
    pixels = torch.randint(256, (8, 128, 128, 3), dtype=torch.uint8)
    batch = data.Batch(pixels, np.float32([[0, 1, 10, 10, 60, 60]]), np.ones((8, 3), np.float32), [], [])
    step = training.Step(*parts, utils.World(), CPU, utils.hardware.select_precision("auto", CPU), 10)
    return step, model, batch


def guard_seconds():
    """A step, and the guard's work in it, timed on its own."""
    step, model, batch = make_step("yolov8n.yaml", utils.Hyp(optimizer="AdamW"))
    whole = median_seconds(lambda: step([batch], RATES))
    state = checkpoint.state_of({"model": model, "ema": training.Ema(model), "optimizer": step.optimizer})
    running = norms.statistics(model)
    each_step = median_seconds(lambda: (norms.joined(running), (norms.joined(running) * 0).sum()))
    snapshot = median_seconds(lambda: checkpoint.is_finite(state) and checkpoint.host_copy(state))
    return whole, each_step + snapshot / guard.HEALTHY_INTERVAL


def census_row(cfg, optimizer):
    step, model, batch = make_step(cfg, utils.Hyp(optimizer=optimizer))
    step([batch], RATES)
    with Census([*model.parameters(), *model.buffers(), batch.images]) as census:
        step([batch], RATES)
    gradients = sum(parameter.grad.nbytes for parameter in model.parameters())
    return [cfg, optimizer, census.operators, len(census.reads), f"{gradients / 1e6:.1f} MB"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--fraction", type=float, default=1, help="short epochs more often fall in a quiet spell")
    length = vars(parser.parse_args())
    os.environ.pop("OMP_NUM_THREADS", None)
    with common.scratch(), utils.console.muted():
        turns = np.array([[epoch_seconds(*setup, turn, length) for setup in SETUPS] for turn in range(TURNS)])
        with utils.hardware.configured(CPU, utils.hardware.cpu_count()):
            whole, guarding = guard_seconds()
    for title, summary in [("fastest", np.min), ("median", np.median)]:
        one, two, beside = summary(turns, (0, 2))
        print(f"The {title} epoch takes {one:.1f} s on 1 rank and {two:.1f} s on 2: {one / two:.2f} times as fast.")
        print(f"Beside another run, it takes {beside:.1f} s on 1 rank: the cores allow {2 * one / beside:.2f}.")
    print(f"The guard takes {1000 * guarding:.2f} of a step's {1000 * whole:.0f} ms: {guarding / whole:.2%}.")
    steps = [("yolov8n.yaml", "Muon"), ("yolov8n.yaml", "SGD"), ("yolov5n.yaml", "SGD"), ("yolov8l.yaml", "SGD")]
    common.show(["Model", "Optimizer", "Operators", "Host reads", "Gradients"], itertools.starmap(census_row, steps))
