"""Reading the frames of sources, in threads, ahead of the model."""

import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import cv2

from boxwright.utils import images
from boxwright.utils.boxes import Array
from boxwright.utils.data.sources import paths
from boxwright.utils.errors import Failure, InputError
from boxwright.utils.media.sources import Source
from boxwright.utils.system import console

BATCH_SIZE = 8
USUAL_RATE = 30.0  # frames a second, where a video gives no hint at all
RECONNECT_DELAYS = (0.5, 1, 2, 4)
_STREAM_TIMEOUT_MS = 10_000
_set_log_level = getattr(cv2.utils, "logging", cv2).setLogLevel  # it moved during OpenCV 4


@dataclass(frozen=True)
class Frame:
    source: Source
    image: Array
    number: int = 0  # from 1, in a video or stream
    seconds: float = 0.0
    rate: float = 0.0  # of the frames that are used


class Reader:
    """One thread reads all files in order, and each stream has its own."""

    def __init__(self, sources: Sequence[Source], stride: int) -> None:
        self._stride = stride
        self._is_live = any(source.kind == "stream" for source in sources)
        self._queue: queue.Queue[Frame | Exception | None] = queue.Queue(BATCH_SIZE)
        self._closed = threading.Event()
        groups = [
            [source for source in sources if source.kind != "stream"],
            *([source] for source in sources if source.kind == "stream"),
        ]
        self._threads = [threading.Thread(target=self._read, args=(group,), daemon=True) for group in groups]

    def __enter__(self) -> "Reader":
        # FFmpeg and OpenCV would log a stream's address, with its password.
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
        self._log_level = _set_log_level(0)
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
        _set_log_level(self._log_level)

    def batches(self, should_stop: Callable[[], bool]) -> Iterator[list[Frame]]:
        """Files come in full batches. A stream's frames do not wait for company. A source's failure comes last."""
        running, frames, failures = len(self._threads), [], []
        while running and not should_stop():
            with suppress(queue.Empty):
                item = self._queue.get(timeout=0.2)
                if isinstance(item, Frame):
                    frames.append(item)
                else:
                    running -= 1
                    failures += [item] if item else []
            if frames and (len(frames) == BATCH_SIZE or not running or (self._is_live and self._queue.empty())):
                yield frames
                frames = []
        if failures:
            raise failures[0]

    def _read(self, sources: Sequence[Source]) -> None:
        try:
            for frame in (frame for source in sources for frame in self._frames(source)):
                if not self._put(frame):
                    return
            self._put(None)
        except Exception as error:
            self._put(error)

    def _put(self, item: Frame | Exception | None) -> bool:
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._queue.put(item, timeout=0.2)
                return True
        return False

    def _frames(self, source: Source) -> Iterator[Frame]:
        try:
            yield from [Frame(source, images.read(source.location))] if source.kind == "image" else self._video(source)
        except InputError as error:
            if source.kind == "stream":
                raise
            console.warn(f"skipped {error}")

    def _video(self, source: Source) -> Iterator[Frame]:
        capture, started = _open(source), time.monotonic()
        if not capture.isOpened():
            raise InputError(
                "it cannot be opened as a video", "Check the file, or the address and its password.", source.title
            )
        rate = _frame_rate(capture, source)
        # A file that is served over a network has an end, and reaching it is no drop.
        is_still = paths.suffix(source.title) in images.SUFFIXES
        length = 1 if is_still else capture.get(cv2.CAP_PROP_FRAME_COUNT)
        is_live = source.kind == "stream" and length <= 0
        delays = iter(RECONNECT_DELAYS)
        number = 0
        try:
            while not self._closed.is_set():
                if capture.grab():
                    number, delays = number + 1, iter(RECONNECT_DELAYS)
                    if (number - 1) % self._stride == 0 and (image := capture.retrieve()[1]) is not None:
                        seconds = time.monotonic() - started if is_live else (number - 1) / rate
                        yield Frame(
                            source, images.as_rgb(image, "BGR"), 0 if is_still else number, seconds, rate / self._stride
                        )
                elif not is_live:
                    break
                elif (delay := next(delays, None)) is None:
                    raise Failure(
                        f"{source.title}: the stream dropped, "
                        f"and {len(RECONNECT_DELAYS)} attempts to reconnect failed. What came before is saved."
                    )
                else:
                    console.warn(f"{source.title}: the stream dropped. Reconnecting in {delay:g} s.")
                    capture.release()
                    self._closed.wait(delay)
                    capture = _open(source)
        finally:
            capture.release()
        if number < 0.9 * length and not self._closed.is_set():
            console.warn(f"{source.title}: it ends after {number:,} of the {length:,.0f} frames that it states.")


def _open(source: Source) -> cv2.VideoCapture:
    if source.location.isdecimal():
        return cv2.VideoCapture(int(source.location))
    timeouts = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, _STREAM_TIMEOUT_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, _STREAM_TIMEOUT_MS]
    return cv2.VideoCapture(source.location, cv2.CAP_FFMPEG, timeouts)


def _frame_rate(capture: cv2.VideoCapture, source: Source) -> float:
    """The stated rate, else that of a file's first timestamps."""
    rate = capture.get(cv2.CAP_PROP_FPS)
    if not 0 < rate < 1000 and source.kind == "video":
        probe = _open(source)
        times = [probe.get(cv2.CAP_PROP_POS_MSEC) for _ in itertools.islice(iter(probe.grab, False), 100)]
        probe.release()
        rate = 1000 * (len(times) - 1) / (times[-1] - times[0]) if times and times[-1] > times[0] else 0
    return rate if 0 < rate < 1000 else USUAL_RATE
