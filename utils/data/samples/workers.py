"""A process that makes batches, and the thread that fetches them from it."""

import multiprocessing
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from boxwright.utils.data.samples.batches import Batch, TrainingBatches, ValidationBatches
from boxwright.utils.errors import Failure, is_from_plugin
from boxwright.utils.system import processes

REMEDY = "Check memory, /dev/shm and the dataset's disk, or use fewer --workers."


class Worker:
    """The process draws each batch into the same block of shared memory, and the thread copies it out.

    torch's DataLoader maps fresh memory for every batch, pins all batches in one thread, cannot start on an epoch
    before the last one is over, and has no public way to end a stuck worker.
    """

    def __init__(self, maker: TrainingBatches | ValidationBatches, worker_count: int, device: torch.device) -> None:
        self._device = device
        self._pixels = torch.empty(maker.batch_bytes, dtype=torch.uint8).share_memory_()
        self._connection, far_end = multiprocessing.Pipe()
        arguments = maker, worker_count, self._pixels, far_end
        self._process = multiprocessing.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        far_end.close()  # the process now holds the only copy, so its death ends any wait for it
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="loader")

    def order(self, key: Any) -> Future[Batch]:
        return self._thread.submit(self._fetch, key)

    def close(self) -> None:
        """A worker holds nothing that could be lost, and SIGKILL ends a stuck one too."""
        self._process.kill()
        self._thread.shutdown(cancel_futures=True)
        self._process.join()
        self._connection.close()

    def _fetch(self, key: Any) -> Batch:
        try:
            self._connection.send(key)
            answer, detail = self._connection.recv()
        except (EOFError, OSError):
            raise Failure(f"a loader worker died (process {self._process.pid}). {REMEDY}") from None
        if isinstance(answer, Exception):
            raise answer from RuntimeError(f"In a loader worker:\n{detail}")
        batch: Batch = answer
        images = host_images(detail, self._device)
        # NumPy copies in this thread alone, where torch would start a team of threads for each worker.
        np.copyto(images.numpy(), np.ndarray(images.shape, np.uint8, self._pixels.numpy()))
        return batch._replace(images=images)


def host_images(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Room for images on their way to a device. For a GPU it is pinned, so that the copy need not be waited for."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=torch.uint8)
    with torch.cuda.device(device):  # a new thread's current device is GPU 0, where pinning would open a context
        return torch.empty(shape, dtype=torch.uint8, pin_memory=True)


def _serve(
    maker: TrainingBatches | ValidationBatches, worker_count: int, pixels: Tensor, connection: Connection
) -> None:
    """Answer each key with the batch, less its images, and their shape; or with an exception and its traceback."""
    processes.become_child()
    cv2.setNumThreads(0)
    if isinstance(maker, TrainingBatches):
        maker.share_memory_among(worker_count)
    try:
        while True:
            key = connection.recv()
            try:
                batch = maker.make(key, pixels.numpy())
            except Exception as error:
                trace = traceback.format_exc()
                # An exception loses its traceback on the way, and a plugin's own kind may not get there at all.
                connection.send((Failure(trace.rstrip()) if is_from_plugin(error) else error, trace))
            else:
                connection.send((batch._replace(images=None), tuple(batch.images.shape)))  # type: ignore[arg-type]
    except (EOFError, OSError):
        return  # the run has ended
