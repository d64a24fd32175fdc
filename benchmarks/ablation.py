"""What each part of the default recipes adds: short runs at 160 px, one change at a time, one run a core."""

import argparse
import multiprocessing
import os
import time

import common
from helpers import rows

from boxwright import train
from boxwright.utils.system import console, hardware

TUNED = {"weights": common.SHARED / "weights" / "yolov5n.pt"}
COLUMNS = {
    "BCCD": {"data": "bccd", "epochs": 4},
    "Aquarium": {"data": "aquarium", "epochs": 8},
    "BCCD, fine-tuned": {"data": "bccd", "epochs": 4, **TUNED},
    "Aquarium, fine-tuned": {"data": "aquarium", "epochs": 4, **TUNED},
}
CHANGES = {
    "the defaults": {},
    "`--seed 1`": {"seed": 1},
    "`--optimizer AdamW`": {"optimizer": "AdamW"},
    "`--hyp hyp.scratch-low.yaml`": {"hyp": "hyp.scratch-low.yaml"},
    "`--batch 32`": {"batch_size": 32},
    "`--nan-to-zero`": {"nan_to_zero": True},
}
for setting in ("clip_norm=0", "clip_norm=100", "lr0=0.003", "mosaic=0 scale=0.2", "ema_decay=0", "norm_batches=0"):
    CHANGES[f"`{setting}`"] = {"set": setting.split()}


def run(job):
    """mAP50-95 on val after the last epoch, and the run's CPU seconds."""
    options = job | {"data": common.SHARED / "data" / job["data"], "imgsz": 160, "device": "cpu"}
    started = time.process_time()
    with console.muted():
        row = rows(train.run(**options, noval=True, nosave=True, noplots=True) / "results.csv")[-1]
    return float(row["metrics/mAP_0.5:0.95"]), time.process_time() - started


def table_rows(changes, results):
    usual = None
    for change in changes:
        scores, seconds = zip(*(next(results) for _ in COLUMNS), strict=True)
        usual = usual or sum(seconds)
        yield [change, *(f"{score:.3f}" for score in scores), f"{sum(seconds) / usual:.2f}"]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    jobs = [column | change for change in CHANGES.values() for column in COLUMNS.values()]
    with common.scratch(), multiprocessing.get_context("spawn").Pool(hardware.cpu_count()) as pool:
        common.show(["Change", *COLUMNS, "CPU time"], table_rows(CHANGES, pool.imap(run, jobs)))
