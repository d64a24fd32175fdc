"""What the benchmarks share. Importing this makes the checkout and the tests' helpers importable."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
DATASETS = ["bccd", "aquarium", "thermal", "particles"]  # of SHARED, each of another kind
# For figures that are not about the recipe: the default's augmentation would change with the epochs and the boxes.
FIXED_AUGMENTATION = ["mosaic=0.5", "scale=0.3"]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
# Containers often set this. A checkout would then be compiled at every start, and an installed package never.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


class Failed(SystemExit):
    """A command has failed. Uncaught, this ends the benchmark with the command's last lines."""


class OutOfTime(Failed):
    """A command was ended, or never started, because its deadline had come."""


def lines(command, environment, deadline=None):
    """The lines that a command prints. It is ended, with its descendants, at `deadline` of time.monotonic()."""
    from helpers import kill_tree

    def is_late():
        return deadline is not None and time.monotonic() >= deadline

    if is_late():
        raise OutOfTime("No time was left to start it.")
    command, seen = list(map(str, command)), []
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    with subprocess.Popen(command, env=environment, **settings) as process:
        timer = threading.Timer(deadline and deadline - time.monotonic(), kill_tree, [process.pid])
        timer.start()
        try:
            for line in process.stdout:
                seen.append(line)
                yield line
            process.wait()
        finally:
            timer.cancel()
    if process.returncode:
        kind, verdict = (OutOfTime, "ran out of time") if is_late() else (Failed, "failed")
        raise kind(f"{''.join(seen[-30:])}\nThis {verdict}: {' '.join(command)}")


def show(header, rows):
    """Print a Markdown table."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


@contextlib.contextmanager
def scratch():
    """Work in a temporary folder, with a cache of its own."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BOXWRIGHT_CACHE"] = os.path.join(folder, "cache")
        os.chdir(folder)
        yield Path(folder)
        os.chdir(ROOT)


def tree_memory(pid):
    """Bytes of Pss_Anon plus Pss_Shmem of a process and its descendants: what they own, without mapped files."""
    from helpers import descendants

    total = 0
    for member in [pid, *descendants(pid)]:
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{member}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text)))
    return total


@contextlib.contextmanager
def watching(pid, period=0.25):
    """Gives a list that fills with (seconds, tree_memory) samples."""
    samples, done, started = [], threading.Event(), time.perf_counter()

    def watch():
        while not done.wait(period):
            samples.append((time.perf_counter() - started, tree_memory(pid)))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
