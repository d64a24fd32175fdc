"""One training in a child process, so that whatever befalls it costs that training only."""

import dataclasses
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from boxwright.utils.errors import Diverged, OutOfMemory, as_failure
from boxwright.utils.evaluation.metrics import METRIC_COLUMNS, fitness
from boxwright.utils.evolution.history import Job, Result
from boxwright.utils.evolution.pruning import Curve
from boxwright.utils.options.fields import environment
from boxwright.utils.options.train import TrainOptions
from boxwright.utils.system import console, files, processes
from boxwright.utils.system.dist import World

Train = Callable[[TrainOptions, World, Callable[[dict[str, float | None], Path], None], processes.Stop], Path]
_STATUSES: dict[type, str] = {Diverged: "diverged", OutOfMemory: "out_of_memory"}


def _context() -> Any:
    """Trials are forked from a server that has imported everything, where the system has one."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["boxwright.train"])
    folder = os.getcwd()
    os.chdir(files.PACKAGE)  # the server does not get our path, and looks in its own folder first
    try:
        forkserver.ensure_running()
    finally:
        os.chdir(folder)
    return multiprocessing.get_context("forkserver")


class Trial:
    """The parent's side. `connection` becomes readable whenever there is news."""

    def __init__(self, job: Job, train: Train, config: TrainOptions, bars: Curve, neighbours: int) -> None:
        self.job, self.folder = job, config.folder
        context = _context()
        self.connection, theirs = context.Pipe(duplex=False)
        self._process = context.Process(
            target=_work, args=(train, config, bars, neighbours, theirs, multiprocessing.get_start_method())
        )
        self._process.start()
        theirs.close()
        self._started = self._heard = time.monotonic()
        self._patience = environment("BOXWRIGHT_TRIAL_TIMEOUT", 600)
        self._latest = Result("running")

    def poll(self) -> Result | None:
        """The result, once the child has ended or has been ended for making no progress."""
        alive = self._process.is_alive()
        with suppress(EOFError, OSError):
            while self.connection.poll():
                self._latest, self._heard = self.connection.recv(), time.monotonic()
        result = self._latest
        if result.status == "running" and not alive:
            code = self._process.exitcode
            cause = f"it was ended by {signal.Signals(-code).name}" if code < 0 else f"it exited with status {code}"
            result = dataclasses.replace(
                result, status="killed", error=cause + (", as when memory runs out" if code == -9 else "")
            )
        elif result.status == "running" and time.monotonic() - self._heard > self._patience:
            result = dataclasses.replace(result, status="hung", error=f"it made no progress for {self._patience:g} s")
        elif result.status == "running":
            return None
        self.close()
        scored = result.status in ("finished", "stopped_early")
        return dataclasses.replace(
            result, fitness=result.fitness if scored else None, seconds=round(time.monotonic() - self._started, 3)
        )

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


class _Losing(Exception):
    pass


class _Reporter(processes.Stop):
    """The child's side. The training loop asks it at every batch whether to stop, which is the sign of life."""

    def __init__(self, connection: Connection, bars: Curve) -> None:
        super().__init__()
        self.connection, self.bars = connection, bars
        self.result, self._sent = Result("running"), 0.0

    def listening(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def reason(self) -> int:
        if time.monotonic() - self._sent > 0.5:
            self.send()
        return 0

    def send(self, **changes: Any) -> None:
        self.result, self._sent = dataclasses.replace(self.result, **changes), time.monotonic()
        self.connection.send(self.result)

    def on_epoch(self, row: dict[str, float | None], _folder: Path) -> None:
        done, metrics = int(row["epoch"] or 0) + 1, {column: row[column] for column in METRIC_COLUMNS.values()}
        *_, map50, map50_95 = metrics.values()
        changes: dict[str, Any] = {"epochs": done}
        if map50 is not None and map50_95 is not None:
            best = max(self.result.fitness or 0, latest := fitness(map50, map50_95))
            changes |= {"fitness": best, "curve": self.result.curve | {done: best}}
            if latest == best:
                changes["metrics"] = metrics
        self.send(**changes)
        if self.result.curve.get(done, 1) < self.bars.get(done, 0):
            raise _Losing


def _work(
    train: Train, config: TrainOptions, bars: Curve, neighbours: int, connection: Connection, start_method: str
) -> None:
    processes.become_child()
    multiprocessing.set_start_method(start_method, force=True)  # for its own loader workers
    reporter = _Reporter(connection, bars)
    try:
        with console.muted():
            train(config, World(local_size=neighbours), reporter.on_epoch, reporter)
        reporter.send(status="finished")
    except _Losing:
        reporter.send(status="stopped_early")
    except Exception as error:
        failure = as_failure(error)
        status = _STATUSES.get(type(failure), "failed")
        reporter.send(status=status, error=str(failure) if failure else traceback.format_exc().rstrip())
