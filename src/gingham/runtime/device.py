"""An open device: its memory, its copies, and the status words that kernels write."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gingham.base.dtypes import U8, U32, Array, DType
from gingham.base.files import Quota
from gingham.base.settings import Settings
from gingham.devices.driver import Buffer, Driver, Fence, KernelDriver
from gingham.kernels.ir import LAUNCHES, PEAK
from gingham.runtime.kernel_cache import KernelCache
from gingham.runtime.memory import Allocation, Pool, capacity_for
from gingham.runtime.repairs import CopyMethod, Repairs, SyncMode

PIECE = 16 << 10
READINGS = 64
"""Far more than can be under way at once."""


class Copier:
    """Moves contiguous arrays to and from buffers."""

    def __init__(self, driver: Driver, method: CopyMethod = CopyMethod.WHOLE) -> None:
        self.driver, self.method = driver, method

    def write(self, buffer: Buffer, values: Array) -> None:
        self.copy(self.driver.write, buffer, values, self.method)

    def read(self, buffer: Buffer, values: Array) -> None:
        self.copy(self.driver.read, buffer, values, self.method)

    read_unchecked = read
    """For a check that reads again, with `read`, before it acts on what it saw."""

    @staticmethod
    def copy(move: Callable[..., None], buffer: Buffer, values: Array, method: CopyMethod) -> None:
        data = values.reshape(-1).view(U8)
        if method == CopyMethod.PIECES:
            for start in range(0, data.size, PIECE):
                move(buffer, data[start : start + PIECE], start)
        elif data.size:
            move(buffer, data, 0, method == CopyMethod.MAPPED)


@dataclass(frozen=True)
class Reading:
    lost: int
    """Launches that were queued and never finished."""
    peak: int


@dataclass(frozen=True)
class PendingReading:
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
        self.expected = 0
        self.reset()

    def reset(self) -> None:
        self.driver.finish()
        self.driver.write(self.buffer, np.zeros(8, U8))
        self.expected = 0

    def request(self) -> PendingReading:
        """Of the words as they are once all that is now queued has run."""
        fence = self.driver.read_later(self.buffer, landing := next(self._landings))
        return PendingReading(fence, landing.view(U32), self.expected)

    def collect(self) -> Reading:
        """What has happened since the last time."""
        reading = self.request().get()
        if reading.lost or reading.peak:
            self.reset()
        return reading


class Device:
    def __init__(
        self, driver: Driver, settings: Settings, repairs: Repairs, copier: Copier
    ) -> None:
        self.driver, self.info, self.settings = driver, driver.info, settings
        self.repairs, self.copier, self.quota = repairs, copier, Quota(settings.cache_dir)
        self.pool, self.status = Pool(driver), Status(driver)
        self.kernel_cache = (
            KernelCache(driver, settings, self.quota) if isinstance(driver, KernelDriver) else None
        )
        self.checked = settings.check != "off"
        self._least_sync = SyncMode.SERIAL if settings.serialize else SyncMode.FREE

    @property
    def sync(self) -> SyncMode:
        return self.repairs.sync or self._least_sync

    def upload(self, values: Array) -> Allocation:
        allocation = self.pool.take(capacity_for(values.nbytes))
        self.copier.write(allocation.buffer, values)
        return allocation

    def download(self, buffer: Buffer, dtype: DType, size: int, checked: bool = True) -> Array:
        values = np.empty(size, dtype)
        (self.copier.read if checked else self.copier.read_unchecked)(buffer, values)
        return values
