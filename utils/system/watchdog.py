"""Ending all ranks when one of them fails or freezes.

A rank that waits in a collective cannot help itself: gloo blocks in C++, and with NCCL the host blocks in its next
read of the GPU. Both release the GIL. So each rank has two threads, which touch neither a process group nor a GPU:

- The heartbeat posts a sign of life to the ranks' store, and reads those of the others. It beats through long work,
  such as a download or a scan. It blocks if the process that hosts the store is frozen.
- The watch never waits for the store without a limit. It sees whose heartbeat has stopped, and ends the process.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from boxwright.utils.errors import Failure
from boxwright.utils.system import console, waiting

GRACE_SECONDS = 5  # for the store to answer, and for the other ranks to hear of a failure
_LEAST_SAVING_SECONDS = 60


class Heartbeat(NamedTuple):
    clock: float  # only its changing matters, since the nodes' clocks may differ
    host: str
    collectives: int  # how many the rank has entered


class FailureReport(NamedTuple):
    """A failure as it travels between the ranks."""

    message: str
    status: int
    state: str
    rank: int  # which reports it
    frozen: tuple[int, ...] = ()  # ranks that can do nothing about it

    def failure(self) -> Failure:
        failure = Failure(self.message)
        failure.status, failure.state, failure.shown = self.status, self.state, True
        return failure


class StoreHost(NamedTuple):
    """The process that holds the store, and the ranks that must count as lost if it does not answer."""

    name: str
    ranks: tuple[int, ...]


class Watchdog:
    """`collectives` says how many this rank has entered. `record` is called once, with the first failure of any."""

    def __init__(
        self,
        rank: int,
        size: int,
        store_host: StoreHost,
        collectives: Callable[[], int],
        record: Callable[[FailureReport], None],
    ) -> None:
        self.prefix = ""  # of this launch's keys in the store, once the ranks have agreed on it
        self._rank = rank
        self._size = size
        self._store_host = store_host
        self._collectives = collectives
        self._record = record
        self._timeout = waiting.timeout()
        self._period = min(self._timeout / 10, 1)
        self._store: Any = None
        self._beats: dict[int, Heartbeat] = {}
        self._silences = [waiting.Wait() for _ in range(size)]
        self._standstill = waiting.Wait()
        self._heard: FailureReport | None = None  # from the store
        self._recorded: FailureReport | None = None
        self._recording = threading.Lock()
        self._leaving = threading.Event()
        self._heart: threading.Thread | None = None
        self._watcher = _start(self._watch)

    def start_heartbeat(self, store: Any) -> None:
        self._heart = _start(lambda: self._beat(store))

    def fail(self, own: FailureReport) -> FailureReport:
        """Publish a failure unless another came first, and record whichever did. Later ones are mostly its echo."""
        with self._recording:
            if self._recorded is None:
                if self._heard is None and self.prefix and self._store_answers():
                    _start(lambda: self._publish(own)).join(GRACE_SECONDS)
                self._recorded = first = self._heard or own
                if first.rank == self._rank or first.frozen:
                    console.failure(first.failure())
                self._record(first)
            return self._recorded

    def leave(self) -> None:
        """End both threads."""
        self._leaving.set()
        self._watcher.join()
        self._part_from_store()

    def suspect(self) -> FailureReport | None:
        """The failure that it would be, if those who have been silent for half the timeout stay so."""
        silent = self._silent_for(self._timeout / 2)
        if not silent:
            return None
        seconds = min(max(silence.seconds for silence in self._silences), self._timeout)
        frozen = tuple(silent) if self._store_answers() else self._store_host.ranks
        message = (
            f"no sign of life from {self._names(silent)} for {seconds:.0f} s: frozen, cut off or never started. "
            f"End what is left of the job, and go on with --resume. {waiting.TIMEOUT_VARIABLE} sets this time."
        )
        return FailureReport(message, Failure.status, Failure.state, self._rank, frozen)

    def _beat(self, shared: Any) -> None:
        # These keys need no prefix: a beat that an earlier launch has left never changes.
        keys = [f"boxwright/heartbeat/{rank}" for rank in range(self._size)]
        with suppress(RuntimeError):  # the store's host has died, which the watch sees as silence
            # A connection serves one call at a time, and the main thread's may be waiting for a frozen rank.
            self._store = store = shared.clone()
            for key in keys:
                store.append(key, "")  # reading a key that is absent would wait
            while self._heard is None and not self._leaving.is_set():
                own = Heartbeat(time.time(), socket.gethostname(), self._collectives())
                store.set(keys[self._rank], json.dumps(own))
                posted = enumerate(store.multi_get(keys))
                self._beats = {rank: Heartbeat(*json.loads(beat)) for rank, beat in posted if beat}
                if self.prefix and store.check([f"{self.prefix}/failure"]):
                    self._hear(store.get(f"{self.prefix}/failure"))
                else:
                    self._leaving.wait(self._period)
            store.set(f"{self.prefix}/left/{self._rank}", "")

    def _publish(self, own: FailureReport) -> None:
        with suppress(RuntimeError):
            if self._store is not None:
                self._hear(self._store.compare_set(f"{self.prefix}/failure", "", json.dumps(own)))

    def _hear(self, posted: bytes) -> None:
        *fields, frozen = json.loads(posted)
        self._heard = FailureReport._make([*fields, tuple(frozen)])

    def _part_from_store(self) -> None:
        """Rank 0 may host the store, so it leaves last. A rank that found it gone would report a second failure."""
        if not self._store_answers():
            return
        frozen = self._recorded.frozen if self._recorded else ()
        keys = [f"{self.prefix}/left/{rank}" for rank in range(self._size) if rank not in frozen]
        deadline = time.monotonic() + GRACE_SECONDS

        def outlast_others() -> None:
            with suppress(RuntimeError):
                while time.monotonic() < deadline and not self._store.check(keys):
                    time.sleep(0.02)

        if self._heart:
            self._heart.join(GRACE_SECONDS)
        if self._rank == 0 and self.prefix and self._store is not None:
            _start(outlast_others).join(GRACE_SECONDS + 1)

    def _watch(self) -> None:
        while not self._leaving.wait(self._period):
            for rank, silence in enumerate(self._silences):
                silence.look(self._beats.get(rank))
            if heard := self._heard:
                # The main thread gets a while to notice, and to end in good order. Beside a frozen rank it never will.
                if heard.frozen or not self._leaving.wait(2 * GRACE_SECONDS):
                    self._end_process(heard)
            elif self._silent_for(self._timeout) and (report := self.suspect()):
                self._end_process(report)
            else:
                self._tell_of_waiting()

    def _end_process(self, report: FailureReport) -> None:
        """Without unwinding, and without the destructors of NCCL, which would wait for the ranks that are gone."""
        try:
            # The disk may hang too.
            _start(lambda: self.fail(report)).join(max(self._timeout, _LEAST_SAVING_SECONDS))
            self._part_from_store()
            if any(rank not in report.frozen for rank in range(self._rank)):
                time.sleep(GRACE_SECONDS)  # torchrun ends all when one exits, and the first survivor has files to write
        finally:
            os._exit((self._recorded or report).status)

    def _tell_of_waiting(self) -> None:
        """Now and then, the first of the ranks that wait says for whom."""
        collectives = self._collectives()
        waited = self._standstill.look(collectives)
        if not self._standstill.is_notice_due():
            return
        silent = self._silent_for(waited / 2)
        busy = [rank for rank, beat in self._beats.items() if beat.collectives < collectives]
        if any(rank not in silent + busy for rank in range(self._rank)):
            return
        if silent:
            console.notice(f"waiting for a sign of life from {self._names(silent)}, for {self._timeout:g} s at most.")
        elif busy:
            console.notice(f"waiting for {self._names(busy)}: still at work after {console.duration(waited)}.")

    def _store_answers(self) -> bool:
        """Whether this rank's own beats come back. If they do not, nothing is known of the other ranks."""
        return self._rank not in self._silent_for(self._timeout / 2)

    def _silent_for(self, seconds: float) -> list[int]:
        return [rank for rank, silence in enumerate(self._silences) if silence.seconds >= seconds]

    def _names(self, ranks: list[int]) -> str:
        if self._rank in ranks:
            return self._store_host.name
        hosts = {rank: f" on {beat.host}" for rank, beat in self._beats.items()}
        return console.listing(f"rank {rank}{hosts.get(rank, '')}" for rank in ranks)


def _start(action: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    return thread
