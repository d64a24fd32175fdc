"""SIGKILL at 20 seeded moments, on 1 and on 3 ranks: each run must resume to the uninterrupted run's weights."""

import os
import random
import time
from pathlib import Path

import common
from helpers import HEADS, assert_same_run, kill_tree, on_ranks, start_ranks, status_of, wait_for, write_tiny_dataset

KILLS = 20


def kill_and_resume(ranks):
    # A checkpoint after every step, so that many kills land in a write.
    options = {
        "data": "set",
        "cfg": HEADS[0],
        "imgsz": 64,
        "batch": 6,
        "epochs": 3,
        "noplots": True,
        "resume": "auto",
        "project": f"of{ranks}",
        "env": {"BOXWRIGHT_CHECKPOINT_MINUTES": "0"},
    }

    def launch(name):
        processes = start_ranks(ranks, **options, name=name)
        wait_for(lambda: status_of(f"of{ranks}/{name}"))
        return processes

    processes, started = launch("whole"), time.perf_counter()
    wait_for(lambda: status_of(f"of{ranks}/whole")["state"] == "finished")
    length, moments, unfinished = time.perf_counter() - started, random.Random(ranks), 0
    for process in processes:
        process.communicate()
    for number in range(KILLS):
        processes = launch(number)
        time.sleep(moments.uniform(0, 0.9 * length))
        for process in processes:
            kill_tree(process.pid)
        for process in processes:
            process.communicate()
        unfinished += status_of(f"of{ranks}/{number}")["state"] != "finished"
        on_ranks(ranks, **options, name=number)
        assert_same_run(f"of{ranks}/{number}", f"of{ranks}/whole")
    return [ranks, KILLS, unfinished, "all"]


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with common.scratch():
        write_tiny_dataset(Path("set"))
        common.show(
            ["Ranks", "Kills", "Before the run's end", "Resumed bit for bit"],
            [kill_and_resume(ranks) for ranks in (1, 3)],
        )
