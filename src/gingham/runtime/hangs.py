"""Names the kernel that a device has been running for far too long.

Checked kernels count themselves as they end, and the status keeps a trail of what was queued. So the
count, read beside the queue, says which launch is next. If it has not moved between two looks, and the
slowest device of its kind would have finished that launch by now, the user is told. The wait goes on,
since only the user knows whether it is worth it.
"""

import contextlib
import heapq
import threading
import time
from collections.abc import Iterator

import numpy as np

from gingham.base.dtypes import U8, U32
from gingham.base.errors import GinghamError
from gingham.base.messages import say
from gingham.devices.driver import Kind
from gingham.graph.sizes import typical
from gingham.kernels.ir import LAUNCHES
from gingham.runtime.program import Launch, Program
from gingham.runtime.status import Status

PATIENCE = 15.0
"""Seconds between two looks at the count."""
SLOWEST = {Kind.CPU: 2e9, Kind.INTEGRATED: 5e10, Kind.DISCRETE: 2e11}
"""Operations in a second."""
SPANS_UNDER_WAY = 4
Suspect = tuple[str, int]
"""What the device is busy with, and how much work that is."""


class HangWatch:
    def __init__(self, status: Status, counted: bool) -> None:
        self.status, self.counted, self.info = status, counted, status.driver.info
        self._lock = threading.Lock()
        self._next_look, self._still_since = 0.0, 0.0
        self._position: tuple[int, int | None] | None = None
        """At the last look: the launches that were queued, and those that had ended if that is known."""
        self._told = False

    def __call__(self, waited: float) -> None:
        """Several threads may be waiting, and the reading of the count waits too."""
        if waited >= PATIENCE and self._lock.acquire(blocking=False):
            try:
                if (now := time.monotonic()) >= self._next_look:
                    self._next_look = now + PATIENCE
                    self._look(now, waited)
            finally:
                self._lock.release()

    def _look(self, now: float, waited: float) -> None:
        position = self.status.expected, (ended := self._count() if self.counted else None)
        if position != self._position or now - self._still_since > waited:
            self._position, self._still_since, self._told = position, now, False
        elif not self._told and (suspect := self._next_launch(ended) or self._latest_call()):
            text, work = suspect
            if now - self._still_since > work / SLOWEST[self.info.kind]:
                self._told = True
                say(
                    f"{self.info.name} has not finished {text}, after {waited:.0f} s. That is far "
                    "longer than expected, so the device may have hung. Press Ctrl-C to stop, and "
                    "try `gingham doctor`."
                )

    def _count(self) -> int | None:
        """None if the device cannot copy while it runs a kernel."""
        words, answered = np.zeros(2, U32), threading.Event()

        def read() -> None:
            with contextlib.suppress(GinghamError, MemoryError):
                self.status.driver.read(self.status.buffer, words.view(U8))
                answered.set()

        with contextlib.suppress(RuntimeError):  # No thread starts once Python is ending.
            threading.Thread(target=read, daemon=True).start()
        return int(words[LAUNCHES]) if answered.wait(1) else None

    def _trail(self) -> Iterator[tuple[int, Program, list[Launch], int]]:
        """The latest first."""
        for before, reference, first, count, times in reversed(list(self.status.trail)):
            if program := reference():
                yield before, program, program.launches[first : first + count], times

    def _next_launch(self, ended: int | None) -> Suspect | None:
        for before, program, launches, times in self._trail():
            if ended is not None and (ahead := (ended - before) & 0xFFFFFFFF) < 1 << 31:
                launch = launches[min(ahead, len(launches) * times - 1) % len(launches)]
                wave, waves = [launch], program.waves
                if self.status.driver.overlaps:  # Any of its wave may be the one that is stuck.
                    wave = [x for x in launches if waves[x.number] == waves[launch.number]]
                places = dict.fromkeys(str(program.fragment(x).locations()[0]) for x in wave)
                text = f"the kernel for {' or '.join(places)} in {program.name}"
                return text, sum(x.kernel.work for x in wave)
        return None

    def _latest_call(self) -> Suspect | None:
        """Without the count, any of the spans that may be under way could be the one."""
        if not (trail := list(self._trail())):
            return None
        works = (times * sum(x.kernel.work for x in launches) for *_, launches, times in trail)
        _, program, launches, _ = trail[0]
        place = program.fragment(max(launches, key=lambda x: typical(x.kernel.work))).locations()[0]
        text = f"a kernel in or before {program.name}, whose largest kernel is for {place}"
        return text, sum(heapq.nlargest(SPANS_UNDER_WAY, works))
