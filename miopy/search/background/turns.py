"""When the caller is quiet, so that a race is not disturbed by its work."""

import time

# The caller is busy if its process uses this share of a core. Waiting for a GPU counts, since drivers spin.
_BUSY_SHARE = 0.25
_WINDOW_SECONDS = 0.04
# A turn starts no further race after the first figure, and ends at the second.
_TURN_SECONDS, LONGEST_TURN_SECONDS = 0.05, 0.5
# The share of the caller's time that turns may take, counting at most so many seconds that went by without one.
_TURN_SHARE, _SAVED_SECONDS = 1 / 3, 1.5


class Activity:
    """Watches the processor time of this process, less that of the thread that asks."""

    def __init__(self) -> None:
        self._last_busy = time.monotonic()
        self._sample: tuple[float, float] | None = None

    def idle_seconds(self) -> float:
        now, used = time.monotonic(), time.process_time() - time.thread_time()
        if self._sample is None:
            self._last_busy, self._sample = now, (now, used)
        then, before = self._sample
        if used - before > _BUSY_SHARE * max(now - then, _WINDOW_SECONDS):
            self._last_busy = now
        if now - then >= _WINDOW_SECONDS:
            self._sample = now, used
        return now - self._last_busy


class Turns:
    """The pauses that a GPU's busy caller makes."""

    def __init__(self) -> None:
        self.is_wanted = self.is_given = False
        self._started = self._next = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._next

    @property
    def is_spent(self) -> bool:
        return time.monotonic() - self._started > _TURN_SECONDS

    def begin(self) -> None:
        if not self.is_given:
            self._started, self.is_given = time.monotonic(), True

    def end(self) -> None:
        if self.is_given:
            lasted = time.monotonic() - self._started
            self._next = max(self._next, self._started - _SAVED_SECONDS) + lasted / _TURN_SHARE
        self.is_wanted = self.is_given = False
