"""Waits for a device that may never answer.

Python hears Ctrl-C only between calls into C, and a driver's wait is one such call. So a helper thread
waits in the driver, and the caller waits for that thread, a slice of time after another.
"""

import time
from collections.abc import Callable

from gingham.base.errors import DeviceLostError
from gingham.base.interruptions import is_quitting

SLICE, GRACE = 0.05, 3.0
"""Seconds: between two looks for a signal, and that a program which is ending gives its device."""


class Waiter:
    def __init__(self) -> None:
        self.on_delay: Callable[[float], None] = lambda seconds: None
        """Told after each slice how long the wait has been."""
        self._abandoned: Callable[[], bool] | None = None
        self._grace = GRACE

    def until(self, is_over: Callable[[], bool]) -> None:
        """`is_over` waits for up to a slice."""
        started = time.monotonic()
        try:
            while not is_over():
                self.on_delay(waited := time.monotonic() - started)
                # Only the main thread hears Ctrl-C, and Python then waits for all the others.
                if waited > self._grace and is_quitting():
                    self._grace = 0
                    raise DeviceLostError("The device did not answer before the program ended.")
        except BaseException:
            self._abandoned = is_over
            raise

    def is_stuck(self) -> bool:
        """Whether what an interrupted wait was for still does not come."""
        deadline = time.monotonic() + self._grace
        while self._abandoned and not self._abandoned():
            if time.monotonic() > deadline:
                return True
        return False
