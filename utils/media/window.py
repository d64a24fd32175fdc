"""The windows of --view-img. They belong to the main thread."""

import math
import os
import re
import sys
import time
from collections.abc import Callable

import cv2

from boxwright.utils import images
from boxwright.utils.boxes import Array
from boxwright.utils.errors import InputError
from boxwright.utils.media.reader import Frame

STILL_SECONDS = 0.5  # for which a still image is shown
LAST_STILL_SECONDS = 5  # more for the last, which may be the only one. It is finite, so that a script never hangs.
_MOST_SIDE = 960  # of a window as it opens, so that it fits on a screen
_POLL_MS = 50
_NO_KEY, _ESCAPE, _SPACE = -1, 27, 32


def require_display() -> None:
    """Without one, OpenCV's toolkit aborts the process."""
    is_headless = re.search(r"GUI:\s+NONE", cv2.getBuildInformation())
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if is_headless or not has_display:
        raise InputError(
            "--show (--view-img) needs a display, and an OpenCV that is not headless",
            "Drop the flag, and look at the saved images.",
        )


class Windows:
    """One window for all files, and one for each stream."""

    def __init__(self, is_interrupted: Callable[[], bool]) -> None:
        self.were_closed = False  # by the user
        self._is_interrupted = is_interrupted
        self._names: set[str] = set()
        self._shows_a_still = False

    def show(self, frame: Frame, picture: Array) -> None:
        """Space pauses, and any key goes on."""
        name = frame.source.stem if frame.source.kind == "stream" else "Boxwright"
        if name not in self._names:
            self._names.add(name)
            cv2.namedWindow(name, cv2.WINDOW_NORMAL | cv2.WINDOW_KEEPRATIO)
            cv2.resizeWindow(name, *images.shrunk_size(frame.size, _MOST_SIDE))
        cv2.setWindowTitle(name, frame.source.title)
        cv2.imshow(name, cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
        self._shows_a_still = not frame.number
        if self._wait(STILL_SECONDS if self._shows_a_still else 0) == _SPACE:
            self._wait(math.inf)

    def linger(self) -> None:
        """Give the user time to look at the last image."""
        if self._shows_a_still and not self.were_closed and self._wait(LAST_STILL_SECONDS) == _SPACE:
            self._wait(math.inf)

    def close(self) -> None:
        if self._names:  # a headless OpenCV would raise
            cv2.destroyAllWindows()

    def _wait(self, seconds: float) -> int:
        """Keep the windows alive until a key is pressed, and return it. Python sees Ctrl-C only between the polls."""
        end = time.monotonic() + seconds
        while True:
            key = cv2.waitKey(_POLL_MS if seconds else 1)
            if key in (ord("q"), _ESCAPE) or not all(map(_is_open, self._names)):
                self.were_closed = True
            if key != _NO_KEY or self.were_closed or self._is_interrupted() or time.monotonic() >= end:
                return key


def _is_open(name: str) -> bool:
    """A toolkit that cannot tell gives -1. Qt raises once its last window is gone."""
    try:
        return cv2.getWindowProperty(name, cv2.WND_PROP_VISIBLE) != 0
    except cv2.error:
        return False
