"""Device memory: a pool that recycles buffers, and scratch space that all programs share.

Asking a driver for a buffer may take longer than a kernel, and a training step wants the same sizes
every time. So a buffer whose last reference dies goes on a shelf for its exact capacity. While the shelves
hold too much, each new buffer displaces those that were wanted longest ago. When memory runs short, all go.
"""

import bisect
import contextlib
import enum
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence

from gingham.base.errors import DeviceFullError, OutOfMemoryError
from gingham.base.messages import amount
from gingham.base.target import UNKNOWN_MEMORY, ceil_div, power_of_two_above
from gingham.devices.driver import Buffer, Driver

GUARD = 64
"""Every buffer has at least so many spare bytes, in which an audit looks for stray writes."""
IDLE_ALLOWANCE, MOST_OVERSIZE = 256 << 20, 4


def capacity_for(size: int) -> int:
    return (size + GUARD + 255) // 256 * 256


def rounded_up(capacity: int) -> int:
    """For an array whose size changes from call to call, so that a few shelves serve all sizes."""
    step = max(min(power_of_two_above(capacity), 1 << 20), power_of_two_above(capacity) // 16)
    return ceil_div(capacity, step) * step


class Lane(enum.Enum):
    """Borrowers in one lane may get the same buffers, and those in two never do."""

    PROGRAM = enum.auto()
    TWIN = enum.auto()
    FILLER = enum.auto()
    """For arguments that a kernel takes and does not use."""


class Allocation:
    """A buffer that goes back to its pool when the last reference to it does."""

    __slots__ = ("__weakref__", "buffer", "capacity", "error", "sizes")

    def __init__(self, buffer: Buffer, capacity: int, error: BaseException | None = None) -> None:
        self.buffer, self.capacity, self.error = buffer, capacity, error
        """The error says why its contents cannot be trusted."""
        self.sizes: tuple[int, ...] = ()
        """Its contents, if it is a program's table of sizes."""


class _Lease(weakref.ref[Allocation]):
    """Shelves itself when its allocation dies. A `__del__` would swallow a Ctrl-C that landed in it."""

    __slots__ = ("buffer",)
    buffer: Buffer


class _Shelf(list[_Lease]):
    """The idle buffers of one capacity."""

    def __init__(self) -> None:
        self.shelve = self.append
        """Shared, since each object that outlives a few steps hastens Python's next full collection."""
        self.buffers = self.last_wanted = 0
        """Idle or not, and the number of the latest request for one."""


class Pool:
    """Whoever queues work keeps its allocations alive until it is done, so idle means unused."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.target = driver, driver.info.target
        self._shelves: dict[int, _Shelf] = {}
        self._capacities: list[int] = []
        """Those of the shelves, in order."""
        self._requests = itertools.count()
        self._scratch: dict[Lane, weakref.WeakSet[Allocation]] = defaultdict(weakref.WeakSet)
        self._retired: dict[int, Buffer] = {}
        """Bad buffers stay allocated, or the driver would hand their memory out again."""
        self._leases: dict[int, _Lease] = {}
        """The latest for each buffer, by its identity."""
        self._lock = threading.RLock()
        self.reserved = self.peak = 0
        """Bytes taken from the driver, idle ones included."""
        self.ceiling = self.target.memory_bytes
        """The most that it can expect to get. A driver that has refused has shown less."""

    @property
    def idle(self) -> int:
        return sum(capacity * len(shelf) for capacity, shelf in list(self._shelves.items()))

    @property
    def in_use(self) -> int:
        return self.reserved - self.idle

    def reset_peak(self) -> None:
        self.peak = self.reserved

    def take(self, capacity: int) -> Allocation:
        try:
            buffer = (shelf := self._shelves[capacity]).pop().buffer
        except LookupError:
            with self._lock:
                buffer, shelf = self._allocate(capacity), self._shelves[capacity]
        allocation, shelf.last_wanted = Allocation(buffer, capacity), next(self._requests)
        lease = _Lease(allocation, shelf.shelve)
        lease.buffer = buffer
        self._leases[id(buffer)] = lease
        return allocation

    def take_at_least(self, capacity: int) -> Allocation:
        """A slightly larger one, if that is idle. Batches of ever new sizes then reuse a few buffers."""
        if not self._shelves.get(capacity):
            start, stop = (bisect.bisect(self._capacities, capacity * x) for x in (1, 1.25))
            capacity = next(filter(self._shelves.get, self._capacities[start:stop]), capacity)
        return self.take(capacity)

    def take_changing(self, capacity: int, largest: int) -> Allocation:
        """For an array whose size changes from call to call. What it took at its largest may be idle."""
        if capacity <= largest <= MOST_OVERSIZE * capacity and self._shelves.get(largest):
            return self.take(largest)
        return self.take_at_least(rounded_up(capacity))

    def take_idle(self) -> list[Allocation]:
        return [self.take(size) for size, shelf in list(self._shelves.items()) for _ in shelf[:]]

    def retire(self, buffer: Buffer) -> None:
        """It is never handed out again."""
        with self._lock:
            self._retired[id(buffer)] = buffer
            if (lease := self._leases.pop(id(buffer), None)) and lease() is None:
                for shelf in list(self._shelves.values()):
                    with contextlib.suppress(ValueError):
                        shelf.remove(lease)

    def renew(self, allocation: Allocation) -> None:
        """Gives it another buffer if its own is retired. Its contents are lost."""
        if id(allocation.buffer) in self._retired:
            donor = self.take(allocation.capacity)
            lease = _Lease(allocation, self._shelves[allocation.capacity].shelve)
            lease.buffer = donor.buffer
            self._leases[id(lease.buffer)], allocation.buffer = lease, lease.buffer

    def _allocate(self, capacity: int) -> Buffer:
        if not self.fits(capacity):
            raise self.too_large(capacity, "An array")
        if self.reserved + capacity > self.target.memory_bytes:
            self.release_idle()
        elif self.idle > max(IDLE_ALLOWANCE, self.reserved // 2):
            self.release_idle(down_to=self.reserved - capacity)
        if self.reserved + capacity > self.target.memory_bytes:
            raise DeviceFullError
        try:
            buffer = self.driver.allocate(capacity)
        except DeviceFullError:
            self.ceiling = min(self.ceiling, self.reserved + capacity // 2)
            raise
        if capacity not in self._shelves:
            self._shelves[capacity] = _Shelf()
            bisect.insort(self._capacities, capacity)
        self._shelves[capacity].buffers += 1
        self.reserved += capacity
        self.peak, self.ceiling = max(self.peak, self.reserved), max(self.ceiling, self.reserved)
        return buffer

    def release_idle(self, down_to: int = 0) -> None:
        with self._lock:
            for capacity, shelf in sorted(self._shelves.items(), key=lambda x: x[1].last_wanted):
                with contextlib.suppress(IndexError):  # Another thread may take the last one.
                    while self.reserved > down_to:
                        del self._leases[id(shelf.pop().buffer)]
                        self.reserved, shelf.buffers = self.reserved - capacity, shelf.buffers - 1
                if not shelf.buffers:
                    del self._shelves[capacity]
            self._capacities = sorted(self._shelves)

    def borrow(self, capacities: Sequence[int], lane: Lane = Lane.PROGRAM) -> list[Allocation]:
        """Distinct scratch buffers. Calls never overlap, so others in the lane may hold the same ones."""
        sound = (x for x in self._scratch[lane] if id(x.buffer) not in self._retired)
        spare = sorted(sound, key=lambda allocation: allocation.capacity)
        found = {}
        for number in sorted(range(len(capacities)), key=capacities.__getitem__, reverse=True):
            place = bisect.bisect_left(spare, capacities[number], key=lambda x: x.capacity)
            fits = (
                place < len(spare) and spare[place].capacity <= MOST_OVERSIZE * capacities[number]
            )
            found[number] = spare.pop(place) if fits else self.take_at_least(capacities[number])
        self._scratch[lane].update(found.values())
        return [found[number] for number in range(len(capacities))]

    def fits(self, capacity: int) -> bool:
        return capacity <= self.target.buffer_bytes

    def too_large(self, capacity: int, what: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"Out of device memory. {what} needs {amount(capacity)}, and {self.driver.info.name} "
            f"allows {amount(self.target.buffer_bytes)} in one buffer. Use a smaller batch or model."
        )

    def shortage(self, needed: int, note: str = "") -> OutOfMemoryError:
        total = self.target.memory_bytes
        whole = f"of the {amount(total)} " * (total != UNKNOWN_MEMORY)
        need = f"This needs {amount(needed)}, and " * bool(needed)
        return OutOfMemoryError(
            f"Out of device memory. {need}{amount(self.in_use)} "
            f"{whole}on {self.driver.info.name} is in use.{note} "
            "Use a smaller batch or model, delete arrays that you no longer need, or close other programs."
        )
