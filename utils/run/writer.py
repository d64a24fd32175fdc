"""Writing files while training goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundWriter:
    """Runs writes in order on one thread. After one has failed, those behind it are dropped."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "writer")
        self._writes: deque[Future[None]] = deque()

    def submit(self, write: Callable[[], None]) -> None:
        """Queue a write, whose content must not change any more."""
        before = self._writes[-1] if self._writes else None

        def in_turn() -> None:
            if before:
                before.result()
            write()

        self._writes.append(self._thread.submit(in_turn))

    def check(self) -> None:
        """Raise the failure of any write that has ended."""
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def wait(self) -> None:
        """Let every write end, and raise the first failure."""
        while self._writes:
            self._writes.popleft().result()

    def close(self) -> None:
        self._thread.shutdown()
