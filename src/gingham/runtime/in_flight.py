"""The calls that have been queued, and whose buffers must stay alive until the device is done.

Marking a place in the queue costs as much as two launches. So small calls gather in a batch that
shares one mark, which is made once they add up to some work, or when someone waits for a result.
A large call is a batch by itself. The host runs a few batches ahead, as far as memory allows.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from gingham.base.target import UNKNOWN_MEMORY, Target
from gingham.devices.driver import Fence
from gingham.runtime.executable import Call
from gingham.runtime.memory import Allocation

F = TypeVar("F", bound=Fence)
MOST_BATCHES, LARGE_BATCH = 3, 128 << 20
"""Two that hold so many bytes keep the device busy, and a third would cost another copy of the weights."""
LAUNCHES_IN_A_BATCH, WORK_IN_A_BATCH = 64, 2e8


def spare_memory(target: Target) -> int:
    """Bytes that may go to running ahead, or to a patrol's copies."""
    return 256 << 20 if target.memory_bytes == UNKNOWN_MEMORY else target.memory_bytes // 16


@dataclass(eq=False)
class Batch(Generic[F]):
    calls: list[Call] = field(default_factory=list)
    launches: int = 0
    work: int = 0
    bytes_held: int = 0
    fence: F | None = None
    """None while it takes more calls."""
    peak: int = 0
    """What the sentinel was already seen to find while they were queued."""


class InFlight(Generic[F]):
    def __init__(self, target: Target, mark: Callable[[], F]) -> None:
        self.batches: deque[Batch[F]] = deque()
        self._mark, self._spare = mark, spare_memory(target)

    def add(self, call: Call, peak: int = 0) -> None:
        if not self.batches or self.batches[-1].fence:
            self.batches.append(Batch())
        batch, (launches, work, bytes_held) = self.batches[-1], call.cost
        batch.calls.append(call)
        batch.launches += launches
        batch.work += work
        batch.bytes_held += bytes_held
        if peak > batch.peak:
            batch.peak = peak
        if (
            batch.launches >= LAUNCHES_IN_A_BATCH
            or batch.work >= WORK_IN_A_BATCH
            or batch.bytes_held > self._spare
        ):
            self.fence_of(batch)

    def fence_of(self, batch: Batch[F]) -> F:
        batch.fence = batch.fence or self._mark()
        return batch.fence

    def calls(self) -> list[Call]:
        return [call for batch in self.batches for call in batch.calls]

    def maker_of(self, allocation: Allocation) -> Batch[F] | None:
        return next((x for x in self.batches for call in x.calls if allocation in call.fresh), None)

    @property
    def is_full(self) -> bool:
        if not (self.batches and self.batches[-1].fence):
            return False
        held = sum(batch.bytes_held for batch in self.batches)
        most = MOST_BATCHES - (self.batches[-1].bytes_held > LARGE_BATCH)
        return held > self._spare or len(self.batches) >= most
