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
        if self.signal:
            return self.signal
        is_late = self.deadline is not None and time.monotonic() >= self.deadline
        return OUT_OF_TIME if is_late else 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Within this block, a signal is only noted. Python lets no thread but the main one handle signals."""

        def note(number: int, _frame: object) -> None:
            self.signal = number

        previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                is_under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_under_nohup:
                    previous[number] = signal.signal(number, note)
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


def interrupted(reason: int, advice: str) -> Interrupted:
    """The failure that stands for a signal, with the status that a shell would give."""
    status = 130 if reason == signal.SIGINT else 143
    return Interrupted(f"stopped by {signal.Signals(reason).name}. {advice}", status)


def become_child() -> None:
    """Leave signals to the parent, which must checkpoint before its helpers go, and die when the parent does."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # a collection would touch, and so copy, every object that a fork shares
    parent = multiprocessing.parent_process()
    assert parent is not None

    def end_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
