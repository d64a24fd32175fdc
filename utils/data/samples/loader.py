"""Getting batches to the device ahead of their use, from workers that stay for the whole run and never hang it."""

import concurrent.futures
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from boxwright.utils.data.samples.batches import Batch, TrainingBatches, ValidationBatches
from boxwright.utils.data.samples.workers import REMEDY, Worker, host_images
from boxwright.utils.errors import Failure
from boxwright.utils.options.fields import environment
from boxwright.utils.system import console

Maker = TypeVar("Maker", TrainingBatches, ValidationBatches)
_SHARED_MEMORY = "/dev/shm"
_SHARED_MEMORY_SHARE = 0.8  # of what is free; NCCL needs some too
_SPARE_BATCHES = 4  # that are ordered ahead, beyond one for each worker


class Loader(Generic[Maker]):
    """Gives a maker's batches. For a GPU their images are on it; targets and colour factors always stay on the host.

    With `keep`, each batch is made once, without workers, and stays on the device. Its users must not write to it.
    """

    def __init__(self, maker: Maker, workers: int, device: torch.device, keep: bool = False) -> None:
        self.maker: Maker = maker
        self.device = device
        self._worker_count: int = workers
        self._keep: bool = keep
        self._timeout = environment("BOXWRIGHT_LOADER_TIMEOUT", 300)
        self._workers: list[Worker] = []
        self._turns = itertools.cycle(range(workers))
        self._ordered: dict[Any, concurrent.futures.Future[Batch]] = {}
        self._kept: dict[Any, Batch] = {}
        self._told: set[str] = set()

    def batches(self, keys: Iterable[Any], then: Iterable[Any] = ()) -> Iterator[Batch]:
        """The maker's batch for each key.

        `then` is a guess at the keys of the next calls. The workers go on to those, so that the next call need not
        wait for its first batches. A wrong guess costs only that work.
        """
        if self._keep:
            return self._warning_of_unreadable(map(self._kept_batch, keys))
        made = self._from_workers(list(keys), then) if self._worker_count else map(self._made_here, keys)
        batches = self._warning_of_unreadable(made)
        return copied_ahead(batches, self.device) if self.device.type == "cuda" else batches

    def __enter__(self) -> "Loader[Maker]":
        return self

    def __exit__(self, *_: object) -> None:
        while self._workers:
            self._workers.pop().close()
        self._ordered.clear()
        self._kept.clear()

    def _made_here(self, key: Any) -> Batch:
        batch = self.maker[key]
        if self.device.type != "cuda":
            return batch
        return batch._replace(images=host_images(batch.images.shape, self.device).copy_(batch.images))

    def _kept_batch(self, key: Any) -> Batch:
        if key in self._kept:
            return self._kept[key]
        batch = self.maker[key]
        batch = batch._replace(images=batch.images.to(self.device))
        if not batch.unreadable:  # the file may be back next time
            self._kept[key] = batch
        return batch

    def _from_workers(self, keys: list[Any], then: Iterable[Any]) -> Iterator[Batch]:
        while keys and len(self._workers) < self._worker_count:
            self._workers.append(Worker(self.maker, self._worker_count, self.device))
        ahead: int = self._worker_count + _SPARE_BATCHES
        upcoming = [*keys, *itertools.islice(then, ahead)]
        for at, key in enumerate(keys):
            self._order(upcoming[at : at + 1 + ahead])
            order = self._ordered.pop(key)
            if not concurrent.futures.wait([order], self._timeout).done:
                raise Failure(f"a loader worker died or is stuck (no batch in {self._timeout:g} seconds). {REMEDY}")
            yield order.result()

    def _order(self, keys: list[Any]) -> None:
        """Have the workers make these batches, and no others. They take turns, as `PARTNER_LAGS` expects."""
        for unwanted in self._ordered.keys() - keys:
            self._ordered.pop(unwanted).cancel()
        for key in keys:
            if key not in self._ordered:
                self._ordered[key] = self._workers[next(self._turns)].order(key)

    def _warning_of_unreadable(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            for message in set(batch.unreadable) - self._told:
                self._told.add(message)
                console.warn_from_any_rank(f"the run goes on without {message}")
            yield batch


def copied_ahead(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """The batches with their images on the device. Each is copied on a second stream while the one before is used."""
    streams = torch.get_device_module(device)
    computing, copying = streams.current_stream(device), streams.Stream(device)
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
    """As many workers as shared memory has room for: each needs a batch of it, and Docker gives it 64 MB."""
    if not workers or not os.path.isdir(_SHARED_MEMORY):
        return workers
    free = shutil.disk_usage(_SHARED_MEMORY).free
    fitting = min(workers, int(_SHARED_MEMORY_SHARE * free / batch_bytes))
    if fitting < workers:
        console.notice(
            f"{_SHARED_MEMORY} has {console.size(free)} free, enough for {fitting} of the {workers} workers. "
            "Under Docker, add --shm-size 8g."
        )
    return fitting
