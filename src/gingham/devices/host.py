"""Stands in for a device where there is no driver. The reference then runs every fragment."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gingham.base.target import Target
from gingham.devices.driver import Buffer, DeviceInfo, Driver, Fence

if TYPE_CHECKING:
    from gingham.base.dtypes import Array

HOST = DeviceInfo(
    "host",
    0,
    "NumPy on the host",
    np.__version__,
    Target(False, 1, buffer_bytes=1 << 40, memory_bytes=1 << 40),
)


class HostDriver(Driver):
    info = HOST

    def allocate(self, size: int) -> Buffer:
        return np.empty(size, np.uint8)

    host_memory = allocate

    def write(self, buffer: Buffer, data: Array, offset: int = 0, mapped: bool = False) -> None:
        buffer[offset : offset + data.size] = data

    def read(self, buffer: Buffer, data: Array, offset: int = 0, mapped: bool = False) -> None:
        data[:] = buffer[offset : offset + data.size]

    def read_later(self, buffer: Buffer, data: Array) -> Fence:
        self.read(buffer, data)
        return self

    def copy(self, source: Buffer, target: Buffer, size: int) -> None:
        target[:size] = source[:size]

    def fill(self, buffer: Buffer, byte: int, offset: int, size: int) -> None:
        buffer[offset : offset + size] = byte

    def fence(self) -> Fence:
        return self

    def finish(self) -> None:
        """Nothing is ever queued."""

    wait = finish
