"""The time that checks may take once a program is under way."""

import contextlib
import time
from collections.abc import Iterator

SHARE = 0.0025
"""For the patrol, and as much for copies. Twins take the rest of about 1%, counted in calls."""
MOST_SAVED = 0.02
"""Seconds. More would make the checks come in bursts after every pause."""


class Budget:
    """Earns a share of the time that passes. A check may overdraw it, and the next one then waits."""

    def __init__(self, share: float = SHARE) -> None:
        self.share, self._earning_since = share, time.perf_counter()

    @property
    def seconds(self) -> float:
        earned = self.share * (time.perf_counter() - self._earning_since)
        return earned if earned < MOST_SAVED else MOST_SAVED

    def spend(self, seconds: float) -> None:
        self._earning_since = time.perf_counter() + (seconds - self.seconds) / self.share

    @contextlib.contextmanager
    def spending(self, free: bool = False) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.spend(0 if free else time.perf_counter() - started)
