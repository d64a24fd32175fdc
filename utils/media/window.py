"""The window of --view-img. It belongs to the main thread."""

import os
import re
import sys

import cv2

from boxwright.utils.boxes import Array
from boxwright.utils.errors import InputError


def require_display() -> None:
    """Without one, OpenCV's toolkit aborts the process."""
    is_headless = re.search(r"GUI:\s+NONE", cv2.getBuildInformation())
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if is_headless or not has_display:
        raise InputError(
            "--view-img needs a display, and an OpenCV that is not headless",
            "Drop the flag, and look at the saved images.",
        )


def show(title: str, picture: Array) -> bool:
    """Returns whether the user has pressed q."""
    cv2.imshow(title, cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
    return cv2.waitKey(1) == ord("q")


def close_all() -> None:
    cv2.destroyAllWindows()
