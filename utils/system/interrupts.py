"""Ending a command that has nothing to save, at once and tidily, on any request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from boxwright.utils.system import processes


class _Signalled(KeyboardInterrupt):
    """No `except Exception` takes it for a fault of whatever was being read."""


@contextmanager
def unwinding(advice: str) -> Iterator[None]:
    """Let every stop signal unwind the block as Ctrl-C does, so that temporary files and workers are removed."""

    def unwind(number: int, _frame: object) -> None:
        raise _Signalled(number)

    previous: dict[int, Any] = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in processes.STOP_SIGNALS:
                is_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_nohup:
                    previous[number] = signal.signal(number, unwind)
        yield
    except _Signalled as signalled:
        raise processes.interrupted(signalled.args[0], advice) from None
    finally:
        for restored, handler in previous.items():
            signal.signal(restored, handler)
