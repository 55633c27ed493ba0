"""What the runtime asks of an API. Work runs in the order in which it is queued."""

from __future__ import annotations

import abc
import enum
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gingham.base.target import Target
from gingham.devices.waiting import Waiter

if TYPE_CHECKING:
    from gingham.base.dtypes import Array
    from gingham.kernels.ir import Kernel

Buffer = Any
Start = Callable[[Sequence[Buffer]], Any]
"""Queues a kernel, taking the buffers that are not fixed from a table."""
Replay = Callable[[Sequence[Buffer], int], None]
"""Queues a stretch of launches some number of times. It leaves the table as it is."""


def swap(table: list[Buffer], pairs: Sequence[tuple[int, int]]) -> None:
    for first, second in pairs:
        table[first], table[second] = table[second], table[first]


class BuildError(Exception):
    """The driver would not compile or load a program. The text is the driver's."""


class Fence(Protocol):
    def wait(self) -> None: ...


class KernelBinding(NamedTuple):
    program: Any
    name: str
    groups: int
    group_size: int
    fixed: Mapping[int, Buffer]
    moving: Mapping[int, int]
    """Both are by argument number. This one gives places in the table."""
    work: float = 0
    """In arithmetic operations."""


class Kind(enum.IntEnum):
    CPU = 0
    INTEGRATED = 1
    DISCRETE = 2


USUAL_UNITS = {Kind.DISCRETE: 64, Kind.INTEGRATED: 16, Kind.CPU: 2}
"""For a device that does not say how large it is."""


@dataclass(frozen=True)
class DeviceInfo:
    api: str
    number: int
    name: str
    driver: str
    target: Target
    strength: float = 0.0
    """Ranks devices of one kind."""
    kind: Kind = Kind.CPU
    vendor: int = 0
    route: str = ""
    """The OpenCL platform, Vulkan's driver, or the API below WebGPU."""
    narrowest_subgroup: int = 0
    has_budget: bool = False
    """The driver says how much memory is left at any time."""
    stated: Target | None = None
    """The target as the API gave it, once gingham has refined that."""

    def refined(self, target: Target) -> DeviceInfo:
        return replace(self, target=target, stated=self.stated or self.target)

    @property
    def label(self) -> str:
        return f"{self.api}:{self.number}"

    @property
    def identity(self) -> str:
        """Changes whenever binaries, tuning and repairs may no longer apply."""
        return f"{self.api} {self.name} {self.driver} {self.stated or self.target}"


class Driver(abc.ABC):
    """Memory and order. A driver that can run kernels is a `KernelDriver`."""

    info: DeviceInfo
    overlaps = False
    """Launches that do not depend on each other may run at once."""

    @functools.cached_property
    def waiter(self) -> Waiter:
        """Every wait for queued work goes through it."""
        return Waiter()

    def guard(self) -> None:  # noqa: B027
        """Sees to it that the user is told if the driver ends the process."""

    @abc.abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Raises DeviceFullError, as may any later use of the buffer."""

    @abc.abstractmethod
    def write(self, buffer: Buffer, data: Array, offset: int = 0, mapped: bool = False) -> None:
        """Copies bytes beside queued work, which must not be using the buffer. Later requests see them."""

    @abc.abstractmethod
    def read(self, buffer: Buffer, data: Array, offset: int = 0, mapped: bool = False) -> None:
        """As `write`, the other way."""

    @abc.abstractmethod
    def read_later(self, buffer: Buffer, data: Array) -> Fence:
        """Queues a copy into `host_memory`."""

    @abc.abstractmethod
    def copy(self, source: Buffer, target: Buffer, size: int) -> None:
        """Queues a copy on the device. Up to three more bytes may go with it."""

    @abc.abstractmethod
    def fill(self, buffer: Buffer, byte: int, offset: int, size: int) -> None: ...

    @abc.abstractmethod
    def fence(self) -> Fence: ...

    @abc.abstractmethod
    def finish(self) -> None: ...

    @abc.abstractmethod
    def host_memory(self, size: int) -> Array:
        """Bytes that the device copies to and from at full speed."""


class KernelDriver(Driver):
    suffix: str
    comment = "//"
    """What a source file's name ends with, and what starts a comment in it."""

    @property
    @abc.abstractmethod
    def ulps(self) -> Mapping[str, float]:
        """The error that the API allows each operation."""

    @abc.abstractmethod
    def render(self, kernel: Kernel, name: str) -> str:
        """Source text that stands alone."""

    @abc.abstractmethod
    def compile(self, sources: Sequence[str], optimise: bool) -> Any: ...

    @abc.abstractmethod
    def binary(self, program: Any) -> bytes: ...

    @abc.abstractmethod
    def load(self, binary: bytes, optimise: bool) -> Any: ...

    def finish_loading(self, program: Any) -> None:
        """Does now what `load` has left until each kernel's first use. Several threads may call."""

    @abc.abstractmethod
    def bind(self, binding: KernelBinding) -> Start: ...

    def can_split(self, source: str) -> bool:
        """Whether this kernel, which a user may have edited, can be launched a part at a time."""
        return True

    def prepare(
        self,
        starts: Sequence[Start],
        swaps: Sequence[tuple[int, int]],
        overlapping: Collection[int] = (),
    ) -> Replay:
        """Between two passes, the pairs of places in `swaps` exchange their buffers. The starts
        whose numbers are in `overlapping` need not wait for those since the last that is not."""

        def replay(table: Sequence[Buffer], times: int) -> None:
            own = list(table)
            for _ in range(times):
                for start in starts:
                    start(own)
                swap(own, swaps)

        return replay

    @abc.abstractmethod
    def interval(self, started: Any) -> tuple[float, float]:
        """When a finished launch began and ended, in the device's seconds. Needs `timed`."""
