"""Signals and child processes."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from boxwright.utils.errors import Interrupted

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]
OUT_OF_TIME = 1000  # a reason to stop that is no signal's number


class Stop:
    """Notes a request to stop, so that the work can end at a good moment."""

    def __init__(self, hours: float | None = None) -> None:
        self.deadline = None if hours is None else time.monotonic() + hours * 3600
        self.signal = 0

    def reason(self) -> int:
        """A signal's number, OUT_OF_TIME, or 0 to go on."""
        late = self.deadline is not None and time.monotonic() >= self.deadline
        return self.signal or (OUT_OF_TIME if late else 0)

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _frame: object) -> None:
            self.signal = number

        previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            # nohup asks for SIGHUP to be ignored, by ignoring it before we start.
            heard = [s for s in STOP_SIGNALS if s.name != "SIGHUP" or signal.getsignal(s) != signal.SIG_IGN]
            previous = {number: signal.signal(number, note) for number in heard}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def interrupted(reason: int, advice: str) -> Interrupted:
    return Interrupted(f"stopped by {signal.Signals(reason).name}. {advice}", 130 if reason == signal.SIGINT else 143)


def become_child() -> None:
    """Leave signals to the parent, which must checkpoint before its helpers go, and die when the parent does."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # a collection would touch, and so copy, every object that a fork shares
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
