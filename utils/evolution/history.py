"""A search's history: an append-only file of JSON lines, which any number of commands share under a lock."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxwright.utils.errors import InputError, blame
from boxwright.utils.evolution.pruning import Curve
from boxwright.utils.evolution.space import Genes
from boxwright.utils.system import files

FORMAT = 1
FILE = "history.jsonl"


@dataclass(frozen=True)
class Job:
    """One training: a trial, or with `repeat` from 1, a retraining of a trial's genes on a fresh seed."""

    trial: int
    repeat: int
    genes: Genes
    seed: int

    @property
    def key(self) -> tuple[int, int]:
        return self.trial, self.repeat


@dataclass(frozen=True)
class Result:
    status: str  # finished, stopped_early, diverged, out_of_memory, killed, hung or failed
    epochs: int = 0
    fitness: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)  # of the best epoch
    curve: Curve = field(default_factory=dict)
    seconds: float = 0.0
    error: str = ""


class History:
    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        self.header: dict[str, Any] = {}  # what the search is
        self.target = 0  # the number of trials to reach
        self.jobs: dict[tuple[int, int], Job] = {}
        self.results: dict[tuple[int, int], Result] = {}  # in the order in which they came
        self._offset = self._lines = 0

    @property
    def trials(self) -> list[tuple[Job, Result]]:
        """The trials that have ended, without the retrainings."""
        return [(self.jobs[key], result) for key, result in self.results.items() if not key[1]]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock, with everything read that others have written."""
        with files.locked(self.path.with_name(".history.lock")):
            self.read()
            yield

    def read(self) -> None:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._offset)
            # A last line without its end was torn by a kill, and does not count.
            for line in (line for line in file if line.endswith(b"\n")):
                self._offset, self._lines = self._offset + len(line), self._lines + 1
                with blame(self.path, self._lines):
                    self._apply(line)

    def append(self, event: str, **content: Any) -> None:
        """Add an event. The caller holds the lock."""
        line = json.dumps({"event": event, **content}, default=dataclasses.asdict).encode() + b"\n"
        with self.path.open("ab") as file:
            # A torn line stays, closed and marked, so that no byte that was written is ever changed.
            file.write(line if file.tell() == self._offset else b" torn\n" + line)
            file.flush()
            os.fsync(file.fileno())
        self.read()

    def _apply(self, line: bytes) -> None:
        if line.endswith(b" torn\n"):
            return
        try:
            event = json.loads(line)
            match event["event"]:
                case "search":
                    files.check_format(event["format"], FORMAT)
                    self.header = event
                case "target":
                    self.target = event["trials"]
                case "start":
                    job = Job(**event["job"])
                    self.jobs[job.key] = job
                case "end":
                    curve = {int(done): fitness for done, fitness in event["result"]["curve"].items()}
                    self.results[self.jobs[tuple(event["key"])].key] = Result(**event["result"] | {"curve": curve})
                case "again":
                    del self.results[tuple(event["key"])]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError("this line is damaged", "Remove it: only its trial is lost, and is run again.") from None
