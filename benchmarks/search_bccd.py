"""A real search on BCCD, judged on the test split: its recipe against the one it started from, on fresh seeds."""

import argparse
import statistics

import common

from boxwright import train, utils, val

OPTIONS = {"data": common.SHARED / "data" / "bccd", "imgsz": 96, "epochs": 6, "batch_size": 8, "noval": True}
SEEDS = (101, 102, 103)


def on_test(hyp):
    scores = []
    with utils.console.muted():
        for seed in SEEDS:
            folder = train.run(**OPTIONS, hyp=hyp, seed=seed, noplots=True, nosave=True)
            scores.append(val.run(weights=folder / "weights" / "best.pt", task="test")["map"])
    return f"{statistics.mean(scores):.3f} ({', '.join(f'{score:.3f}' for score in scores)})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hyp", nargs="+", default=["hyp.scratch-low.yaml", "hyp.short.yaml"])
    parser.add_argument("--trials", type=int, default=30)
    options = parser.parse_args()
    rows = [
        [hyp, on_test(hyp), on_test(train.run(**OPTIONS, hyp=hyp, evolve=options.trials) / "hyp_evolve.yaml")]
        for hyp in options.hyp
    ]
    common.show(["Start", "Its mAP50-95 on test", "The evolved recipe's"], rows)
