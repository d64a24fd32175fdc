"""A real search on BCCD, judged on the test split: its recipe against the one it started from, on fresh seeds."""

import argparse
import statistics

import common

from boxwright import train, utils, val

OPTIONS = {"data": common.SHARED / "data" / "bccd", "batch_size": 8, "noval": True}
# scratch-low accumulates up to 8 batches a step. After 6 epochs its mAP is anything from 0.02 to 0.17, by the seed.
RUNS = {"hyp.scratch-low.yaml": {"imgsz": 64, "epochs": 12}, "hyp.short.yaml": {"imgsz": 96, "epochs": 6}}
SEEDS = (101, 102, 103)


def on_test(hyp, run):
    scores = []
    with utils.console.muted():
        for seed in SEEDS:
            folder = train.run(**OPTIONS, **run, hyp=hyp, seed=seed, noplots=True, nosave=True)
            scores.append(val.run(weights=folder / "weights" / "best.pt", task="test")["map"])
    return f"{statistics.mean(scores):.3f} ({', '.join(f'{score:.3f}' for score in scores)})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hyp", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--trials", type=int, default=30)
    options = parser.parse_args()
    rows = []
    for hyp in options.hyp:
        evolved = train.run(**OPTIONS, **RUNS[hyp], hyp=hyp, evolve=options.trials) / "hyp_evolve.yaml"
        rows.append([hyp, on_test(hyp, RUNS[hyp]), on_test(evolved, RUNS[hyp])])
    common.show(["Start", "Its mAP50-95 on test", "The evolved recipe's"], rows)
