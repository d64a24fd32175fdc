"""An epoch on 1 and on 2 ranks of one thread, what the guard adds to a step, and the figures that bound many GPUs."""

import os
import statistics
import time
import timeit

import common
import torch
from helpers import finish, rows, start, torchrun

from boxwright import models, utils
from boxwright.utils import data, training
from boxwright.utils.training import checkpoint, guard, norms

OPTIONS = {"imgsz": 192, "batch": 32, "epochs": 2, "noplots": True, "device": "cpu"}


def epoch_seconds(ranks):
    """The second epoch of the default model and recipe on the demo set, with its validation and checkpoint."""
    finish(start(launcher=torchrun(ranks), env={"OMP_NUM_THREADS": "1"}, **OPTIONS, name=ranks))
    first, second = (float(row["time"]) for row in rows(f"runs/train/{ranks}/results.csv"))
    return second - first


def median_seconds(function, count=7):
    return statistics.median(timeit.repeat(function, number=1, repeat=count))


def guard_seconds():
    """A step of batch 8 at 128 px, the shortest that users run, and the guard's work in it, timed on its own."""
    model = models.Detector(models.read_spec("yolov8n.yaml"), "abc").to(memory_format=torch.channels_last)
    hyp = utils.Hyp(optimizer="AdamW")
    optimizer, ema = training.Optimizer(model, training.Recipe(hyp, 1, 8, 8), []), training.Ema(model)
    step = training.Step(
        training.network.Network(model),
        models.build_loss(model, hyp),
        optimizer,
        utils.World(),
        torch.device("cpu"),
        "off",
        10,
    )
    batch = data.Batch(
        torch.randint(256, (8, 128, 128, 3), dtype=torch.uint8),
        torch.tensor([[0, 1, 10.0, 10, 60, 60]]).numpy(),
        None,
        [],
        [],
    )
    whole = median_seconds(lambda: step([batch], training.recipe.Rates(0.001, 0.001, 0.9)))
    state = checkpoint.state_of({"model": model, "ema": ema, "optimizer": optimizer})
    statistics_ = norms.statistics(model)
    each_step = median_seconds(lambda: (norms.joined(statistics_), (norms.joined(statistics_) * 0).sum()))
    snapshot = median_seconds(lambda: checkpoint.is_finite(state) and checkpoint.host_copy(state))
    return whole, each_step + snapshot / guard.HEALTHY_INTERVAL


def mosaics_a_second(cache):
    """One worker on COCO photos at 640 px. The set is small, so without a cache every mosaic decodes four."""
    store = data.ImageStore(data.load_dataset(str(common.SHARED / "data" / "coco-sample"), ["val"]).splits["val"], 640)
    data.cache_images([store], cache)
    batches = data.TrainingBatches(
        store, data.Sampler(store.split, 0, 16, 640, 32, rect=False, multi_scale=False), utils.Hyp(), utils.World(), 0
    )
    started = time.perf_counter()
    count = sum(len(batches[data.Epoch(epoch), number].images) for epoch in range(6) for number in range(3))
    return count / (time.perf_counter() - started)


if __name__ == "__main__":
    os.environ.pop("OMP_NUM_THREADS", None)
    with common.scratch(), utils.console.muted():
        one, two = epoch_seconds(1), epoch_seconds(2)
        with utils.hardware.configured(torch.device("cpu"), utils.hardware.cpu_count()):
            (whole, guarding), cached, uncached = guard_seconds(), mosaics_a_second("ram"), mosaics_a_second("off")
    common.show(
        ["Measure", "Value"],
        [
            ["an epoch on 1 rank, on 2 ranks", f"{one:.1f} s, {two:.1f} s: {one / two:.2f} times as fast"],
            ["the guard in a step", f"{1000 * guarding:.2f} of {1000 * whole:.0f} ms: {guarding / whole:.2%}"],
            ["mosaics a second from one worker: cached, with four decodes each", f"{cached:.0f}, {uncached:.0f}"],
        ],
    )
