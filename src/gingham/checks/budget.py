"""The time that checks may take once a program is under way."""

import contextlib
import time
from collections.abc import Iterator

SHARE = 0.01
MOST_SAVED = 0.25


class Budget:
    """Earns a share of the time that passes. A check may overdraw it, and the next one then waits."""

    def __init__(self, share: float = SHARE) -> None:
        self.share, self._balance, self._updated = share, 0.0, time.perf_counter()

    @property
    def seconds(self) -> float:
        now = time.perf_counter()
        self._balance = min(self._balance + self.share * (now - self._updated), MOST_SAVED)
        self._updated = now
        return self._balance

    def spend(self, seconds: float) -> None:
        self._balance -= seconds

    @contextlib.contextmanager
    def spending(self, free: bool = False) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.spend(0 if free else time.perf_counter() - started)
