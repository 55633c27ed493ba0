"""Now and then passes test patterns through the memory that a program writes.

A stuck bit may spoil only some values, or lie in one of the hundreds of buffers that small calls' results
rotate through. The few calls that get a twin would seldom meet it. A scrub tests a call's scratch and
results just before the call, while they hold nothing, together with idle buffers of the same sizes.

Those are idle just after a batch of calls has been judged. So scrubs come then, for as many batches in a
row as can be in flight, which takes them once around the rotation. Scratch does not rotate, so such a
sweep tests it once.
"""

import functools
import math
import weakref

from cachetools import LRUCache

from gingham.checks.memory_test import NOISE, passes_for
from gingham.devices.driver import BuildError
from gingham.kernels.scans import ScanKind
from gingham.runtime.device import Device
from gingham.runtime.executable import Executable
from gingham.runtime.executor import Execution
from gingham.runtime.in_flight import MOST_BATCHES
from gingham.runtime.memory import Allocation
from gingham.runtime.scan import Scan

MOST_SCANS = 16
"""For one program, whose sizes may be new each time. Far fewer can be in flight."""
FIRST_SWEEP, CALLS_PER_SWEEP = 300, 1500
BUFFERS_PER_LAUNCH, MOST_BUFFERS, MOST_BYTES = 12, 64, 4 << 20
"""Limits on the sets of results that one scrub takes beside the call's own."""


class Scrubber:
    def __init__(self, device: Device) -> None:
        self.device, self.is_due = device, False
        self._until_sweep, self._left = FIRST_SWEEP if device.kernel_cache else math.inf, 0
        self._has_room = True
        self._scans = weakref.WeakKeyDictionary[Executable, LRUCache[tuple[int, ...], Scan]]()
        self._swept = weakref.WeakSet[Executable]()
        """Those whose scratch has been tested since the last sweep began."""

    def note_batch(self, calls: int) -> None:
        self._until_sweep -= calls
        if self._until_sweep <= 0:
            self._until_sweep, self._left = CALLS_PER_SWEEP, MOST_BATCHES
            self._swept.clear()
        self.is_due = self._left > 0

    def wants(self, is_new: bool) -> bool:
        """A program that `is_new` to it gets a scrub outside the sweeps."""
        return self.is_due or (is_new and self._has_room and self._until_sweep < math.inf)

    def yield_memory(self) -> None:
        self.is_due, self._has_room, self._left = False, False, 0

    def scrub(self, execution: Execution) -> None:
        """Without room, it does nothing. Outside a sweep, it takes the call's own buffers alone."""
        if in_sweep := self.is_due:
            self.is_due, self._left = False, self._left - 1
        executable, call, program = execution.executable, execution.call, execution.program
        if not (fresh := list(program.fresh)):
            return
        most = min(BUFFERS_PER_LAUNCH * len(program.launches), MOST_BUFFERS)
        sets = min(most // len(fresh), MOST_BYTES // sum(fresh)) if in_sweep else 1
        further, count = fresh * (sets - 1), len(program.scratch) * (executable not in self._swept)
        try:
            scan = self._scan(executable, (*program.scratch[:count], *fresh, *further))
            passes, idle = self._passes, map(self.device.pool.take_at_least, further)
            call.scrubbed = [*executable.scratch[:count], *call.fresh, *idle]
        except MemoryError:
            return
        except BuildError:
            self._until_sweep, self._left = math.inf, 0
            raise
        table = [x.buffer for x in call.scrubbed]
        confirm = execution.confirm if self.device.sync else None
        for numbers in passes:
            scan.queue([*table, numbers.buffer], confirm)
        self._swept.add(executable)

    def _scan(self, executable: Executable, sizes: tuple[int, ...]) -> Scan:
        scans = self._scans.setdefault(executable, LRUCache(MOST_SCANS))
        if sizes not in scans:
            scans[sizes] = Scan(self.device, ScanKind.PATTERN, sizes)
        return scans[sizes]

    @functools.cached_property
    def _passes(self) -> list[Allocation]:
        return list(map(self.device.upload, passes_for([NOISE, NOISE.inverse])))
