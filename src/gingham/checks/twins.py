"""Runs a call a second time in other buffers, and has the device compare the results.

An audit catches what is wrong every time, but sees too little to catch a rare flip. A second run
catches that at the device's own speed, since runs repeat bit for bit. It has its own results and
scratch, for a stuck bit would repeat in the same buffer. Nothing waits: the comparison raises an alarm
in the status words, which are read before anyone sees the call's results.

Under `twice` every call gets a twin. Otherwise calls are picked at random, so that no rhythm of the
program hides any. Such a rare twin does not keep large results for itself. It waits for the call before
it to end, and borrows the buffers which that one frees.
"""

import functools
import itertools
import random
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from gingham.base.dtypes import U8
from gingham.checks.containment import note_failed_check
from gingham.checks.reliability import Reliability
from gingham.checks.transfers import same_bytes
from gingham.devices.driver import BuildError
from gingham.kernels.ir import DIFFERENCE
from gingham.kernels.scans import ScanKind
from gingham.runtime.device import Device
from gingham.runtime.executable import Call, Executable
from gingham.runtime.executor import Execution, queue_call
from gingham.runtime.in_flight import LARGE_BATCH, spare_memory
from gingham.runtime.memory import Lane
from gingham.runtime.program import Program
from gingham.runtime.scan import Scan
from gingham.runtime.status import Status

CALLS_PER_TWIN = 160
TRIES = 3
"""For the test of the comparison, which a flip may spoil too."""
FIRST_PAUSE = 1024
"""Calls without a twin after a shortage of memory. It doubles with each."""
SMALL_PROGRAM = 256 << 20
"""Bytes. Own scratch would nearly double a larger one's memory, so under `on` scrubs alone test that."""


class Twin:
    """All programs' twins share their buffers, as programs share scratch."""

    def __init__(self, call: Call, own_scratch: bool, vouches: bool) -> None:
        executable, program, device = call.executable, call.program, call.executable.device
        self.sizes = call.sizes
        self.vouches = vouches
        """It was made for `twice`, so it shares scratch only for want of memory."""
        self.generation, count = executable.generation, len(program.fresh)
        scratch = program.scratch if own_scratch else []
        self.buffers = device.pool.borrow([*program.fresh, *scratch], Lane.TWIN)
        self._fresh = self.buffers[:count]
        self._executable = executable.with_scratch(self.buffers[count:] or executable.scratch)
        sizes = {x.slot: x.nbytes for x in program.results}
        self._slots = slice(len(program.parameters), len(program.parameters) + count)
        own = range(self._slots.start, self._slots.stop)
        self._comparison = Scan(device, ScanKind.COMPARE, [sizes[x] for x in own])
        self._tail = self._executable.table_for(self._fresh)

    def call_like(self, call: Call) -> Call:
        table = call.table[: self._slots.start] + self._tail
        bindings = self._executable.bindings_for(call.sizes)
        rest = self.generation, bindings, call.cost, call.sizes
        return Call(
            self._executable,
            call.arguments,
            self._fresh,
            table,
            [],
            *rest,
            host_results=call.host_results,
        )

    def run(self, execution: Execution, run_first: Callable[[Execution], object]) -> None:
        call, device = execution.call, execution.device
        second = self.call_like(call)
        if execution.program.calls_host:
            if not _run_in_step(execution, Execution(second)):
                execution.peak = DIFFERENCE
                return
        else:
            run_first(execution)
            execution.peak = max(queue_call(second), execution.peak)
        table = call.table[self._slots] + second.table[self._slots]
        self._comparison.queue(table, execution.confirm if device.sync else None)
        call.ran_twice = True


def _run_in_step(first: Execution, second: Execution) -> bool:
    """A callback, or another device, gets only values on which both runs agree. False if they part."""
    for step, other in itertools.zip_longest(first.run_to_host(), second.run_to_host()):
        if step is not other:
            return False
        first.synchronise()
        if not all(
            same_bytes(first.read(x).view(U8), second.read(x).view(U8)) for x in step.inputs
        ):
            return False
    first.peak = max(first.peak, second.peak)
    return True


class Twins:
    def __init__(self, device: Device, reliability: Reliability) -> None:
        self.device, self.reliability = device, reliability
        self._is_demanded = reliability.twice
        """The user has asked for twins, and would rather have an error than none."""
        self._twins: weakref.WeakKeyDictionary[Executable, Twin] = weakref.WeakKeyDictionary()
        self._random, self._next_pause, self._paused = random.Random(0), FIRST_PAUSE, 0
        self.countdown = self._gap()
        """Calls until the next that is picked."""
        self.borrowers: list[Executable] = []
        """Those whose twins must give their buffers back before the next call."""

    def count_down(self) -> int:
        self.countdown -= 1
        return self.countdown

    def _gap(self) -> int:
        return self._random.randrange(1, 2 * CALLS_PER_TWIN)

    def forget(self) -> None:
        """Gives up all twins' buffers. The queue must be idle."""
        self._twins.clear()
        self.borrowers.clear()

    def borrows(self, executable: Executable) -> bool:
        """A general program's twin serves the sizes of one call."""
        if executable.program.is_general:
            return True
        return not self.reliability.twice and sum(executable.program.fresh) > LARGE_BATCH

    def give_back(self) -> None:
        """The queue must be idle."""
        while self.borrowers:
            self._twins.pop(self.borrowers.pop(), None)

    def yield_memory(self) -> None:
        if self._twins and not self._is_demanded:
            self._paused = self.countdown = self._next_pause
            self._next_pause *= 2
        self.forget()

    def run(self, execution: Execution, run_first: Callable[[Execution], object]) -> None:
        """Queues the call, and its twin if there can be one."""
        self._paused = min(self._paused, self.countdown)
        if self.countdown <= 0:
            self.countdown = self._gap()
        if self._paused <= 0 and (twin := self.of(execution.call)):
            return twin.run(execution, run_first)
        if self.reliability.twice and self.device.kernel_cache:
            self.reliability.note_gap()
        run_first(execution)

    def of(self, call: Call) -> Twin | None:
        executable = call.executable
        twin, twice = self._twins.get(executable), self.reliability.twice
        if twin and (twin.generation, twin.vouches, twin.sizes) == (
            executable.generation,
            twice,
            call.sizes,
        ):
            return twin
        if not self._comparison_works:
            return None
        for own_scratch in self._layouts(call.program):
            try:
                self._twins[executable] = twin = Twin(call, own_scratch, twice)
                self.borrowers += [executable] * self.borrows(executable)
                return twin
            except MemoryError:
                if self._is_demanded:
                    raise
        return None

    def _layouts(self, program: Program) -> Iterator[bool]:
        """Whether it has scratch of its own, the better choice first. Two runs in step cannot share."""
        spare = spare_memory(self.device.info.target)
        if self.reliability.twice or program.bytes_needed <= min(spare, SMALL_PROGRAM):
            yield True
        if not program.calls_host and (self.reliability.twice or sum(program.fresh) <= 4 * spare):
            yield False

    @functools.cached_property
    def _comparison_works(self) -> bool:
        """A comparison that the driver has miscompiled might never raise its alarm, or always."""
        if not self.device.kernel_cache:
            return False
        try:
            tries = ([self._alarm_for(x) for x in (0, 0x80)] for _ in range(TRIES))
            if all(alarms != [0, DIFFERENCE] for alarms in tries):
                raise BuildError("the kernel that compares two runs is wrong")
        except BuildError as error:
            note_failed_check(error, self.device.report)
            return False
        return True

    def _alarm_for(self, last_byte: int) -> int | None:
        status, arrays = Status(self.device.driver), np.zeros((2, 999), U8)
        arrays[1, -1] = last_byte
        pair = list(map(self.device.upload, arrays))
        comparison = Scan(self.device, ScanKind.COMPARE, [arrays.shape[1]], status)
        return comparison.run([x.buffer for x in pair])
