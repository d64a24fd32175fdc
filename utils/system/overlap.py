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
    return iter(lambda: list(itertools.islice(stream, CHUNK)), [])


def overlapped(read: Callable[[Item], Result], chunk: list[Item]) -> list[Result]:
    """`read` of each item. A network disk takes milliseconds a file, but on a local one threads double the CPU time."""
    results, slow_reads = [], 0
    for item in chunk[:_TRIAL_READS]:
        waited = time.perf_counter() - time.thread_time()
        results.append(read(item))
        slow_reads += time.perf_counter() - time.thread_time() - waited > _SLOW_SECONDS
    if slow_reads < _TRIAL_READS / 2:  # one wait is as likely for a core as for the disk
        return results + [read(item) for item in chunk[_TRIAL_READS:]]
    with ThreadPoolExecutor(READS_AT_ONCE) as threads:
        return results + list(threads.map(read, chunk[_TRIAL_READS:]))
