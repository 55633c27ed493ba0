"""An open device: its memory, its copies, and the status words that kernels write."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gingham.base.dtypes import U8, U32, Array, DType
from gingham.base.settings import Settings
from gingham.devices.driver import Buffer, Driver, Fence, KernelDriver
from gingham.kernels.ir import LAUNCHES, PEAK
from gingham.runtime.building import Foundry
from gingham.runtime.memory import Allocation, Pool, capacity_for

PIECE = 16 << 10


class Pace(enum.IntEnum):
    FREE = 0
    SERIAL = 1
    """Waits after every launch."""
    CONFIRMED = 2
    """Also checks that each launch ran, and repeats it if not."""


class CopyMethod(enum.IntEnum):
    WHOLE = 0
    PIECES = 1
    MAPPED = 2


class Copier:
    """Moves contiguous arrays to and from buffers."""

    def __init__(self, driver: Driver, method: CopyMethod = CopyMethod.WHOLE) -> None:
        self.driver, self.method = driver, method

    def write(self, buffer: Buffer, values: Array) -> None:
        self.copy(self.driver.write, buffer, values, self.method)

    def read(self, buffer: Buffer, values: Array) -> None:
        self.copy(self.driver.read, buffer, values, self.method)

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


class Status:
    """Checked kernels count their launches here, and flag NaN and infinity."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.buffer = driver, driver.allocate(capacity_for(8))
        self._bytes = driver.host_memory(8)
        self._words = self._bytes.view(U32)
        self.expected = 0
        self.reset()

    def reset(self) -> None:
        self.driver.finish()
        self.driver.write(self.buffer, np.zeros(8, U8))
        self.expected = 0

    def request(self) -> Fence:
        return self.driver.read_later(self.buffer, self._bytes)

    def collect(self, request: Fence | None = None) -> Reading:
        """What has happened since the last reading. Nothing may have been queued after `request`."""
        (request or self.request()).wait()
        words = self._words.tolist()
        reading = Reading((self.expected - words[LAUNCHES]) & 0xFFFFFFFF, words[PEAK])
        if reading.lost or reading.peak:
            self.reset()
        return reading


class Device:
    def __init__(self, driver: Driver, settings: Settings) -> None:
        self.driver, self.info, self.settings = driver, driver.info, settings
        self.pool, self.status, self.copier = Pool(driver), Status(driver), Copier(driver)
        self.foundry = Foundry(driver, settings) if isinstance(driver, KernelDriver) else None
        self.checked = settings.check != "off"
        self.pace = Pace.SERIAL if settings.serialize else Pace.FREE

    def upload(self, values: Array) -> Allocation:
        allocation = self.pool.take(capacity_for(values.nbytes))
        self.copier.write(allocation.buffer, values)
        return allocation

    def download(self, buffer: Buffer, dtype: DType, size: int) -> Array:
        values = np.empty(size, dtype)
        self.copier.read(buffer, values)
        return values
