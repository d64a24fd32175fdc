"""A real search on BCCD, judged on the test split: its recipe against the one it started from, on fresh seeds."""

import argparse
import statistics

import common

from boxwright import train, val
from boxwright.utils.system import console

OPTIONS = {"data": common.SHARED / "data" / "bccd", "batch_size": 8, "noval": True}
WEIGHTS = common.SHARED / "weights" / "yolov5n.pt"
STARTS = {
    "scratch-low": ("hyp.scratch-low.yaml", {"imgsz": 64, "epochs": 12}),
    "scratch-low-weights": ("hyp.scratch-low.yaml", {"imgsz": 96, "epochs": 10, "weights": WEIGHTS}),
    "default": ("hyp.short.yaml", {"imgsz": 96, "epochs": 6}),
}
SEEDS = (101, 102, 103)


def on_test(hyp, run):
    scores = []
    with console.muted():
        for seed in SEEDS:
            folder = train.run(**OPTIONS, **run, hyp=hyp, seed=seed, noplots=True, nosave=True)
            scores.append(val.run(weights=folder / "weights" / "best.pt", task="test")["map"])
    return f"{statistics.mean(scores):.3f} ({', '.join(f'{score:.3f}' for score in scores)})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument("--trials", type=int, default=30)
    options = parser.parse_args()
    rows = []
    for start in options.starts:
        hyp, run = STARTS[start]
        evolved = train.run(**OPTIONS, **run, hyp=hyp, evolve=options.trials) / "hyp_evolve.yaml"
        rows.append([start, on_test(hyp, run), on_test(evolved, run)])
    common.show(["Start", "Its mAP50-95 on test", "The evolved recipe's"], rows)
