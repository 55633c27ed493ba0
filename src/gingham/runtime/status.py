"""The two words through which kernels tell the host that they ran, and what they saw."""

import itertools
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import U8, U32, Array
from gingham.devices.driver import Driver, Fence
from gingham.kernels.ir import LAUNCHES, PEAK
from gingham.runtime.memory import capacity_for
from gingham.runtime.program import Program

READINGS, TRAIL = 64, 1024
"""Far more than can be under way at once."""


class Reading(NamedTuple):
    lost: int
    """Launches that were queued and never finished."""
    peak: int


class PendingReading(NamedTuple):
    fence: Fence
    words: Array
    expected: int

    def wait(self) -> None:
        self.fence.wait()

    def get(self) -> Reading:
        self.wait()
        words = self.words.tolist()
        return Reading((self.expected - words[LAUNCHES]) & 0xFFFFFFFF, words[PEAK])


class Status:
    """Checked kernels count their launches here, and flag NaN and infinity, until it is reset."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.buffer = driver, driver.allocate(capacity_for(8))
        self._landings = itertools.cycle(driver.host_memory(8 * READINGS).reshape(-1, 8))
        self.trail: deque[tuple[int, weakref.ref[Program], int, int, int]] = deque(maxlen=TRAIL)
        """The count before each of the latest spans, and what `expect` was told of it."""
        self.reset()

    def expect(self, program: Program, first: int, count: int = 1, times: int = 1) -> None:
        """So many launches have been queued, from that number on."""
        self.trail.append((self.expected, weakref.ref(program), first, count, times))
        self.expected += count * times

    def reset(self) -> None:
        self.driver.finish()
        self.driver.write(self.buffer, np.zeros(8, U8))
        self.expected = self._counted = 0
        self.trail.clear()

    def request(self) -> PendingReading:
        """Of the words as they are once all that is now queued has run."""
        fence = self.driver.read_later(self.buffer, landing := next(self._landings))
        return PendingReading(fence, landing.view(U32), self.expected)

    def collect(self) -> Reading:
        """What has happened since the last time."""
        reading = self.request().get()
        if reading.lost or reading.peak:
            self.reset()
        self._counted = self.expected
        return reading

    @property
    def is_counted(self) -> bool:
        """Nothing has been launched since the last time."""
        return self._counted == self.expected
