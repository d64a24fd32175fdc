"""Telling a user, once, that the GPU waits for the loader, and what would help."""

import torch

from boxwright.utils.data.cache import LIMIT_VARIABLE
from boxwright.utils.system import console

_NOTABLE_SHARE = 0.2  # of an epoch
_NOTABLE_SECONDS = 10  # lost in such epochs together
_START_UP_SECONDS = 30  # of the first epoch's wait, which starting the workers and warming the disk can explain


class DataWait:
    """A run on a CPU is told nothing: there the loader and the network share the cores, and none of them idles."""

    def __init__(self, device: torch.device, remedy: str) -> None:
        self.remedy = remedy
        self._is_silent = device.type == "cpu"
        self._excused: float = _START_UP_SECONDS
        self._lost = 0.0

    def review(self, seconds: float, waited: float) -> None:
        """Take note of an epoch whose steps took `seconds`, of which `waited` were spent waiting for batches."""
        unexplained = waited - self._excused
        self._excused = 0
        if self._is_silent or unexplained <= _NOTABLE_SHARE * seconds:
            return
        self._lost += unexplained
        if self._lost >= _NOTABLE_SECONDS:
            console.notice(f"the GPU waited for data for {min(waited / seconds, 1):.0%} of this epoch. {self.remedy}")
            self._is_silent = True


def waiting_remedy(cache_request: str, cache: str, workers: int, wanted_workers: int, usual_workers: int) -> str:
    """What would speed up a loader that has this cache and these workers."""
    if workers < wanted_workers:
        return f"Shared memory holds {workers} of {wanted_workers} workers: under Docker, add --shm-size 8g."
    if workers < usual_workers:
        return f"There are cores for more loader processes: use --workers {usual_workers}."
    if cache == "ram":
        return f"The images are cached, so it takes more CPU cores for each GPU, and --workers above {workers}."
    if cache == "disk":
        return "The image cache is read from disk: use --cache ram if it fits, or set BOXWRIGHT_CACHE to a faster disk."
    if cache_request == "off":
        return "Every image is decoded in every epoch: use --cache ram, or --cache disk with a fast local disk."
    return (
        "Every image is decoded in every epoch: use --cache disk, with BOXWRIGHT_CACHE on a fast local disk and "
        f"{LIMIT_VARIABLE} above the cache's size, or more CPU cores."
    )
