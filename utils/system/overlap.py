"""Reading many small files: one after another on a fast disk, and many at once on a slow one."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
CHUNK = 512
READS_AT_ONCE = 16
_TRIAL_READS = 4
_SLOW_SECONDS = 0.0001  # of waiting for each read


def chunked(items: Iterable[Item]) -> Iterator[list[Item]]:
    stream = iter(items)
    while chunk := list(itertools.islice(stream, CHUNK)):
        yield chunk


def overlapped(read: Callable[[Item], Result], chunk: list[Item]) -> list[Result]:
    """`read` of each item. A network disk takes milliseconds a file, but on a local one threads double the CPU time."""
    trial, rest = chunk[:_TRIAL_READS], chunk[_TRIAL_READS:]
    results = []
    slow_reads = 0
    for item in trial:
        waited_before = _seconds_waited()
        results.append(read(item))
        if _seconds_waited() - waited_before > _SLOW_SECONDS:
            slow_reads += 1
    if slow_reads < _TRIAL_READS / 2:  # one wait is as likely for a core as for the disk
        return results + [read(item) for item in rest]
    with ThreadPoolExecutor(READS_AT_ONCE) as threads:
        return results + list(threads.map(read, rest))


def _seconds_waited() -> float:
    """A clock that runs only while this thread does not."""
    return time.perf_counter() - time.thread_time()
