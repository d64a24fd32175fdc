"""Waiting for another process: never for ever, and never in silence."""

import math
import os
import time

from boxwright.utils.errors import InputError

TIMEOUT_VARIABLE = "BOXWRIGHT_RANK_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 600
_LONGEST_TIMEOUT_SECONDS = 86_400
_FIRST_NOTICE_SECONDS = 30
_LONGEST_GAP_SECONDS = 2  # between two looks at the clock; after a longer one, this process has been suspended itself


def timeout() -> float:
    """The seconds without a sign of life after which another rank, or another command, counts as frozen."""
    text = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= _LONGEST_TIMEOUT_SECONDS:
        raise InputError(f"{TIMEOUT_VARIABLE} cannot be {text!r}", f"Give 1 to {_LONGEST_TIMEOUT_SECONDS} seconds.")
    return seconds


class Wait:
    """How long something has not changed. Look at it about once a second, or more often.

    Time in which this process was suspended does not count, so that a job which is stopped and continued as a whole,
    by Ctrl-Z or a scheduler, blames none of its parts.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._sign: object = None
        self._looked_at = time.monotonic()
        self._last_notice = 0.0

    def look(self, sign: object = None) -> float:
        """The seconds waited. They start again from 0 whenever `sign` differs from the last one."""
        now = time.monotonic()
        self.seconds += min(now - self._looked_at, _LONGEST_GAP_SECONDS)
        self._looked_at = now
        if sign != self._sign:
            self._sign = sign
            self.seconds = self._last_notice = 0.0
        return self.seconds

    def is_notice_due(self) -> bool:
        """True once after a while, and again each time that the wait has doubled."""
        first_notice = min(_FIRST_NOTICE_SECONDS, timeout() / 2)
        if self.seconds < max(first_notice, 2 * self._last_notice):
            return False
        self._last_notice = self.seconds
        return True
