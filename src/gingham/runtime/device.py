"""An open device: its memory, its copies, and the status words that kernels write."""

from collections.abc import Callable

import numpy as np

from gingham.base.dtypes import I32, U8, Array, DType
from gingham.base.errors import BadMemoryError
from gingham.base.files import Quota
from gingham.base.settings import Settings
from gingham.devices.driver import Buffer, Driver, KernelDriver
from gingham.runtime.hangs import HangWatch
from gingham.runtime.journal import Journal
from gingham.runtime.kernel_cache import KernelCache
from gingham.runtime.memory import Allocation, Pool, capacity_for
from gingham.runtime.repairs import CopyMethod, Repairs, SyncMode
from gingham.runtime.report import Report
from gingham.runtime.status import Status

PIECE = 16 << 10


class Copier:
    """Moves contiguous arrays to and from buffers."""

    def __init__(self, driver: Driver, method: CopyMethod = CopyMethod.WHOLE) -> None:
        self.driver, self.method = driver, method

    @property
    def checks_all(self) -> bool:
        """Whether the device is distrusted, so that no copy may go unchecked to save time."""
        return False

    def write(self, buffer: Buffer, values: Array) -> None:
        self.copy(self.driver.write, buffer, values, self.method)

    def read(self, buffer: Buffer, values: Array) -> None:
        self.copy(self.driver.read, buffer, values, self.method)

    read_unchecked = read
    """For a check that reads again, with `read`, before it acts on what it saw."""
    read_again = read
    """For a buffer that an audit reads on every trip of a loop."""

    @staticmethod
    def copy(move: Callable[..., None], buffer: Buffer, values: Array, method: CopyMethod) -> None:
        data = values.reshape(-1).view(U8)
        if method == CopyMethod.PIECES:
            for start in range(0, data.size, PIECE):
                move(buffer, data[start : start + PIECE], start)
        elif data.size:
            move(buffer, data, 0, method == CopyMethod.MAPPED)


class Device:
    def __init__(
        self, driver: Driver, settings: Settings, repairs: Repairs, copier: Copier, report: Report
    ) -> None:
        self.driver, self.info, self.settings = driver, driver.info, settings
        self.report, self.journal = report, Journal(repairs.folder)
        self.repairs, self.copier, self.quota = repairs, copier, Quota(settings.cache_dir)
        self.pool, self.status = Pool(driver), Status(driver)
        self.kernel_cache = (
            KernelCache(driver, settings, self.quota) if isinstance(driver, KernelDriver) else None
        )
        self.checked = settings.check != "off"
        driver.waiter.on_delay = HangWatch(self.status, self.checked)
        self.has_stray_work = False
        """An error has cut a call short. What it had queued may yet write buffers that are now idle."""
        self._least_sync = SyncMode.SERIAL if settings.serialize else SyncMode.FREE

    @property
    def sync(self) -> SyncMode:
        return self.repairs.sync or self._least_sync

    def upload(self, values: Array) -> Allocation:
        while True:
            allocation = self.pool.take_at_least(capacity_for(values.nbytes))
            if self.has_stray_work:
                self.driver.finish()
                self.has_stray_work = False
            try:
                self.copier.write(allocation.buffer, values)
                return allocation
            except BadMemoryError:
                self.pool.retire(allocation.buffer)

    def upload_sizes(self, sizes: tuple[int, ...]) -> Allocation:
        table = self.upload(np.array(sizes, I32))
        table.sizes = sizes
        return table

    def download(self, buffer: Buffer, dtype: DType, size: int, checked: bool = True) -> Array:
        values = np.empty(size, dtype)
        (self.copier.read if checked else self.copier.read_unchecked)(buffer, values)
        return values
