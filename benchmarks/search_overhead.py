"""What a trial costs beyond its training, and whether memory stays flat, over 30 trials on the demo set."""

import statistics
import subprocess
import sys
import time

import common
from helpers import flags

TRIALS = 30
OPTIONS = {"cfg": "yolov5n.yaml", "hyp": "hyp.scratch-low.yaml", "imgsz": 64, "epochs": 2, "fraction": 0.25}


def training_seconds():
    """The epochs of such a run alone, validation included, in a process that is warm."""
    from boxwright import train

    original, spans = train.fit, []

    def timed(*arguments):
        started = time.perf_counter()
        original(*arguments)
        spans.append(time.perf_counter() - started)

    train.fit = timed
    config = train.training.resume.with_defaults(
        train.utils.TrainOptions(**OPTIONS, evolve=1, noplots=True, project="alone")
    )
    with train.console.muted():
        for _ in range(4):
            train.train(config, train.utils.World(), None, train.utils.processes.Stop())
    return statistics.median(spans[1:])


if __name__ == "__main__":
    with common.scratch():
        training = training_seconds()
        command = [sys.executable, common.ROOT / "train.py", *flags(**OPTIONS, evolve=TRIALS)]
        process, started, ends = subprocess.Popen(command, stdout=subprocess.PIPE, text=True), time.perf_counter(), []
        with common.watching(process.pid) as samples:
            while len(ends) < TRIALS:
                if process.stdout.readline().startswith("Trial"):
                    ends.append(time.perf_counter() - started)
        process.terminate()
        process.communicate()
    early, late = (
        max(memory for seconds, memory in samples if ends[first] < seconds < ends[first + 5])
        for first in (1, TRIALS - 6)
    )
    each = (ends[-1] - ends[0]) / (TRIALS - 1)
    common.show(
        ["Measure", "Value"],
        [
            ["peak memory of the process tree, trials 2 to 6", f"{early / 1e6:.0f} MB"],
            ["the same, trials 25 to 29", f"{late / 1e6:.0f} MB ({late / early - 1:+.1%})"],
            ["from one trial's end to the next, files and plot included", f"{each:.2f} s"],
            ["the training in it", f"{training:.2f} s ({each - training:.2f} s less)"],
        ],
    )
