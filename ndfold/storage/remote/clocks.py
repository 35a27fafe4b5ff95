"""The clock of a server's disk, which dates its files and may lag behind the server's own."""

from __future__ import annotations

import math
import time
from functools import cache

from ndfold.storage.versions import SECOND

LONGEST_LAG = 27 * 3600 * SECOND  # which covers any two time zones


class DiskClock:
    """What the dates of files show of it. It had reached each date by the time that the date was seen."""

    def __init__(self) -> None:
        self._lead = -math.inf  # the least by which it is ahead of `time.monotonic`, in seconds
        self._settled = -math.inf  # the monotonic time by which it has passed every date that was seen

    def has_passed(self, date: int, now: int) -> bool:
        """Whether it is sure to have passed the second `date`, where `now` is the time at the server."""
        if date < now - LONGEST_LAG:
            return True
        seen = time.monotonic()
        if date <= now:  # a later one may have been set by a program
            self._lead = max(self._lead, date / SECOND - seen)
        settled = min(seen + 1, date / SECOND + 1 - self._lead)
        self._settled = max(self._settled, settled)
        return settled <= seen

    @property
    def seconds_to_settle(self) -> float:
        return max(self._settled - time.monotonic(), 0)


@cache
def disk_clock(_server: str) -> DiskClock:
    return DiskClock()
