"""Running a maker of batches in worker processes that stay for the whole run, and never hang it."""

import itertools
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import cv2
import torch
from torch.utils.data import DataLoader

from .. import console, options, processes
from ..errors import Failure
from .batches import Batch, TrainingBatches, ValidationBatches

Maker = TypeVar("Maker", TrainingBatches, ValidationBatches)
_SHARED_MEMORY = "/dev/shm"
_PREFETCH = 2


class Loader(Generic[Maker]):
    def __init__(self, maker: Maker, workers: int, device: torch.device) -> None:
        self.maker: Maker = maker
        self.device = device
        self._keys: list[Any] = []
        self._told: set[str] = set()
        self._loader: DataLoader[Any] = DataLoader(
            _FailuresAsValues(maker),
            batch_size=None,
            sampler=self._keys,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=device.type == "cuda",
            timeout=options.environment("BOXWRIGHT_LOADER_TIMEOUT", 300) if workers else 0,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # or each new iterator would draw from the global one
            prefetch_factor=_PREFETCH if workers else None,
            persistent_workers=workers > 0,
        )

    def batches(self, keys: Iterable[Any]) -> Iterator[Batch]:
        """The maker's batch for each key. A new call ends the one before."""
        batches = self._on_host(keys)
        return copied_ahead(batches, self.device) if self.device.type == "cuda" else batches

    def _on_host(self, keys: Iterable[Any]) -> Iterator[Batch]:
        self._keys[:] = keys
        if not self._keys:
            return
        try:
            for batch in self._watched():
                if isinstance(batch, Failure):
                    raise batch
                for message in set(batch.unreadable) - self._told:
                    self._told.add(message)
                    console.warn_from_any_rank(f"the run goes on without {message}")
                yield batch
        except (ConnectionError, EOFError, FileNotFoundError) as error:
            raise Failure(f"a loader worker died while it handed over a batch ({error}).") from None

    def __enter__(self) -> "Loader[Maker]":
        return self

    def __exit__(self, *_: object) -> None:
        # DataLoader has no public way to end its workers, and ends a stuck one with SIGTERM, which ours ignore.
        iterator: Any = self._loader._iterator
        try:
            if iterator is not None:
                iterator._shutdown_workers()
        finally:
            self._kill_workers()
            for worker in getattr(iterator, "_workers", ()):
                worker.join(1)

    def _watched(self) -> Iterator[Batch | Failure]:
        """DataLoader's own timeout misses a worker that sticks while it hands over a batch. Its death is noticed."""
        if not self._loader.num_workers:
            yield from self._loader
            return
        stream = itertools.chain.from_iterable([self._loader])  # starts the iterator under the watchdog too
        for _ in self._keys:
            watchdog = threading.Timer(self._loader.timeout + 1, self._kill_workers)
            watchdog.start()
            try:
                batch = next(stream)
            finally:
                watchdog.cancel()
            yield batch

    def _kill_workers(self) -> None:
        for worker in getattr(self._loader._iterator, "_workers", ()):
            worker.kill()


def copied_ahead(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """The batches with their images on the device. Each is copied on a second stream while the one before is used."""
    streams = torch.get_device_module(device)
    computing, copying = streams.current_stream(device), streams.Stream()
    ready: list[Batch] = []
    try:
        for batch in batches:
            images = torch.empty_like(batch.images, device=device)
            computing.wait_stream(copying)
            copying.wait_stream(computing)  # which may still use the memory that `images` was given
            with streams.stream(copying):
                images.copy_(batch.images, non_blocking=True)
            yield from ready
            ready = [batch._replace(images=images)]
    finally:
        computing.wait_stream(copying)
    yield from ready


def fit_workers(workers: int, batch_bytes: int) -> int:
    """As many workers as shared memory has room for: batches pass through it, and Docker gives it 64 MB."""
    if not workers or not os.path.isdir(_SHARED_MEMORY):
        return workers
    free = shutil.disk_usage(_SHARED_MEMORY).free
    fitting = min(workers, max(free // batch_bytes - 2, 0) // _PREFETCH)
    if fitting < workers:
        console.notice(
            f"{_SHARED_MEMORY} has {console.size(free)} free, enough for {fitting} of the {workers} workers. "
            "Under Docker, add --shm-size 8g."
        )
    return fitting


class _FailuresAsValues(torch.utils.data.Dataset[Batch | Failure]):
    """DataLoader would wrap a worker's failure in the text of its traceback."""

    def __init__(self, maker: TrainingBatches | ValidationBatches) -> None:
        self.maker = maker

    def __getitem__(self, key: Any) -> Batch | Failure:
        try:
            return self.maker[key]
        except Failure as failure:
            return failure


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_number: int) -> None:
    processes.become_child()
    cv2.setNumThreads(0)
