"""A program bound to a device: its kernels, and the buffers that never change.

Binding a thousand launches takes far longer than replaying them. So a general program's launches are bound for
a neighbourhood of sizes, with groups for the largest, and the spare groups return at once. Its scratch is that
of its largest call so far.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gingham.base.dtypes import U32, Array
from gingham.devices.driver import Buffer, Fence, KernelBinding, Replay, Start
from gingham.graph.sizes import interval
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.device import Device
from gingham.runtime.memory import Allocation, capacity_for, rounded_up
from gingham.runtime.program import Cost, Launch, Program, Slot, Swaps

_buffer_of, _capacity_of = map(operator.attrgetter, ("buffer", "capacity"))

HostResults = dict[tuple[int, bytes], Sequence[Array]]


MOST_NEIGHBOURHOODS, SMALL_WORK = 32, 1 << 22
"""A launch of so little work hardly notices its spare groups."""
Ranges = tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Bindings:
    ranges: Ranges
    """For each symbol."""
    starts: dict[int, Start] = field(default_factory=dict)
    replays: dict[tuple[int, int], Replay] = field(default_factory=dict)

    def serves(self, sizes: Sequence[int]) -> bool:
        return all(low <= n <= high for n, (low, high) in zip(sizes, self.ranges, strict=True))


@functools.lru_cache(4096)
def _most(size: int, ranges: Ranges) -> int:
    return interval(size, ranges)[1]


class Executable:
    def __init__(
        self,
        program: Program,
        device: Device,
        intermediates: Iterable[int] = (),
        reads_early: bool = False,
    ) -> None:
        self.name, self.program, self.device = program.name, program, device
        if not (program.is_general or device.pool.fits(capacity := capacity_for(program.largest))):
            raise device.pool.too_large(capacity, f"The result of {program.side.largest}")
        self.kernels: list[CompiledKernel | None] = [None] * len(program.launches)
        """None where the host does the work."""
        self.revision, self.is_whole = -1, False
        """That of the repairs when it last got its kernels, and whether each launch has one."""
        self.is_admitted = False
        """It has had its kernels, and the checks know of it."""
        self.generation = 0
        """Changes with its kernels and its scratch."""
        self.unaudited: set[int] = set()
        """Launches whose present kernels have not been on trial."""
        self.intermediates = {program.results[n].slot for n in intermediates}
        """Results that only the next part of the user's program sees. An infinity there is no news."""
        self.reads_early, self.milestone = reads_early, 0
        """If so, results that are made before the step `milestone` can be read while the rest still runs."""
        self.bytes_needed = program.bytes_needed
        self.scratch: list[Allocation] = []
        self._largest_scratch = [0] * len(program.scratch)
        self._largest_fresh = [0] * len(program.fresh)
        self._constants = {slot: device.upload(x) for slot, x in program.constants.items()}
        self._first_resident = len(program.parameters) + len(program.fresh)
        fresh = range(len(program.parameters), self._first_resident)
        self._returns_fresh = [x.slot for x in program.results] == list(fresh)
        self._resident: list[Buffer] | None = None
        self._tables: dict[tuple[int, ...], Allocation] = {}
        """The constants of its generic kernels."""
        self._bindings: list[Bindings] = []
        """The latest to be used comes first."""
        self._program_at = functools.lru_cache(2)(program.at)

    def install(self, kernels: Sequence[CompiledKernel | None]) -> None:
        for number, (old, new) in enumerate(zip(self.kernels, kernels, strict=True)):
            if new is not old:
                (self.unaudited.add if new else self.unaudited.discard)(number)
                for bindings in self._bindings:
                    bindings.starts.pop(number, None)
                    bindings.replays.clear()
                self.kernels[number] = new
                self.generation += 1
        self.revision, self.is_whole = self.device.repairs.revision, all(kernels)

    def program_for(self, arguments: Sequence[Allocation]) -> Program:
        """At the sizes of a call with these, which takes a while."""
        return self._program_at(arguments[-1].sizes) if self.program.is_general else self.program

    def bindings_for(self, sizes: Sequence[int]) -> Bindings:
        known = self._bindings
        if not known or (sizes and not known[0].serves(sizes)):
            found = next((x for x in known if x.serves(sizes)), None)
            found = found or Bindings(self._neighbourhood(sizes))
            self._bindings = [found, *(x for x in known if x is not found)][:MOST_NEIGHBOURHOODS]
        return self._bindings[0]

    def _neighbourhood(self, sizes: Sequence[int]) -> Ranges:
        cost = self.program.needs_at(sizes)[2] if sizes else self.program.cost
        is_small = cost.work <= cost.launches * SMALL_WORK
        return tuple((n // 4, n * 3 // 2) if is_small else (n * 2 // 3, n * 5 // 4) for n in sizes)

    def bind(
        self,
        launch: Launch,
        kernel: CompiledKernel,
        own: Mapping[Slot, Buffer] | None = None,
        ranges: Ranges = (),
    ) -> Start:
        """To the program's buffers, unless it is given its `own`."""
        assert self.device.kernel_cache
        fixed, moving = {}, {}
        for number, slot in enumerate(launch.arguments):
            if own:
                fixed[number] = own[slot]
            elif slot in self.program.moving:
                moving[number] = slot
            else:
                assert self._resident
                fixed[number] = self._resident[slot - self._first_resident]
        if words := kernel.entry.constants:
            if words not in self._tables:
                self._tables[words] = self.device.upload(np.array(words, U32))
            fixed[len(launch.arguments)] = self._tables[words].buffer
        if kernel.entry.status:
            fixed[len(fixed) + len(moving)] = self.device.status.buffer
        (name, size), driver = kernel.entry[:2], self.device.kernel_cache.driver
        ranges = ranges or tuple((n, n) for n in launch.sizes)
        groups, work = kernel.groups, self.program.launches[launch.number].kernel.work
        if ranges:
            groups, work = _most(groups, ranges), _most(work, ranges)
        work *= driver.can_split(kernel.source)
        return driver.bind(KernelBinding(kernel.program, name, groups, size, fixed, moving, work))

    def start_of(self, launch: Launch, bindings: Bindings | None = None) -> Start:
        bindings = bindings or self.bindings_for(launch.sizes)
        if launch.number not in bindings.starts:
            kernel = self.kernels[launch.number]
            assert kernel
            bindings.starts[launch.number] = self.bind(launch, kernel, ranges=bindings.ranges)
        return bindings.starts[launch.number]

    def replay_of(self, bindings: Bindings, start: int, stop: int, swaps: Swaps) -> Replay:
        """For steps that are all launches with a kernel."""
        if (start, stop) not in bindings.replays:
            assert self.device.kernel_cache
            launches, waves = self.program.launches_in(start, stop), self.program.waves
            starts = [self.start_of(x, bindings) for x in launches]
            overlapping = {n for n, x in enumerate(launches) if waves[x.number] < x.number}
            driver = self.device.kernel_cache.driver
            bindings.replays[start, stop] = driver.prepare(starts, swaps, overlapping)
        return bindings.replays[start, stop]

    def release_scratch(self) -> None:
        self.scratch, self._resident, self._bindings = [], None, []
        self.generation += 1

    def growth_for(self, sizes: Sequence[int]) -> int:
        """The bytes of scratch that it lacks. If there are any, no call may be in flight as it takes them."""
        scratch = self.program.needs_at(sizes)[1]
        if not self.scratch:
            return sum(
                n for n, most in zip(scratch, self._largest_scratch, strict=True) if n > most
            )
        return sum(n for n, held in zip(scratch, self.scratch, strict=True) if n > held.capacity)

    def with_scratch(self, scratch: list[Allocation]) -> Executable:
        """The same kernels and constants, for as long as the generation lasts."""
        other = copy.copy(self)
        if scratch is not self.scratch:
            other.scratch, other._resident, other._bindings = scratch, None, []
        return other

    def _make_room(self, sizes: Sequence[int]) -> None:
        """With some to spare, since each growth has its launches bound again."""
        if self._resident is not None and not self.growth_for(sizes):
            return
        pool, scratch = self.device.pool, self.program.needs_at(sizes)[1]
        self._largest_scratch = list(map(max, scratch, self._largest_scratch))
        self.release_scratch()
        with contextlib.suppress(MemoryError):
            self.scratch = pool.borrow([rounded_up(x + x // 16) for x in self._largest_scratch])
        self.scratch = self.scratch or pool.borrow(scratch)

    def _take_changing(self, capacities: Sequence[int]) -> list[Allocation]:
        pool, fresh = self.device.pool, []
        for n, typical, most in zip(
            capacities, self.program.fresh, self._largest_fresh, strict=True
        ):
            fresh.append(pool.take(n) if n == typical else pool.take_changing(n, most))
        self._largest_fresh = list(map(max, self._largest_fresh, map(_capacity_of, fresh)))
        return fresh

    def table_for(self, moving: Sequence[Allocation]) -> list[Buffer]:
        """Their buffers, followed by its constants and its scratch."""
        if self._resident is None:
            program = self.program
            self.scratch = self.scratch or self.device.pool.borrow(program.scratch)
            self._resident = [
                (self._constants.get(slot) or self.scratch[program.scratch_of[slot]]).buffer
                for slot in range(self._first_resident, program.slots)
            ]
        return [*map(_buffer_of, moving), *self._resident]

    def prepare(self, arguments: Sequence[Allocation]) -> Call:
        program, count = self.program, self._first_resident
        cost, sizes = program.cost, tuple[int, ...]()
        if program.is_general:
            capacities, _, cost = program.needs_at(sizes := arguments[-1].sizes)
            self._make_room(sizes)
            fresh = self._take_changing(capacities)
        else:
            fresh = list(map(self.device.pool.take, program.fresh))
        moving = [*arguments, *fresh]
        results = (
            fresh[:]
            if self._returns_fresh
            else [moving[n] if n < count else self._constants[n] for n, _, _ in program.results]
        )
        table, bindings = self.table_for(moving), self.bindings_for(sizes)
        return Call(self, arguments, fresh, table, results, self.generation, bindings, cost, sizes)

    def rebind(self, call: Call) -> None:
        """For a call of an earlier generation, some of whose buffers may be gone or retired."""
        for allocation in call.fresh:
            self.device.pool.renew(allocation)
        if call.sizes:
            self._make_room(call.sizes)
        call.table = self.table_for([*call.arguments, *call.fresh])
        call.generation, call.bindings = self.generation, self.bindings_for(call.sizes)


@dataclass(eq=False, slots=True)
class Call:
    """Arguments are never written, donated or not, so a call can be run again."""

    executable: Executable
    arguments: Sequence[Allocation]
    fresh: list[Allocation]
    table: list[Buffer]
    results: list[Allocation]
    generation: int
    bindings: Bindings
    cost: Cost
    sizes: tuple[int, ...]
    number: int = 0
    ran_twice: bool = False
    milestone: tuple[int, Fence] | None = None
    """A step, and the mark in the queue just before it."""
    scrubbed: Sequence[Allocation] = ()
    """Buffers through which test patterns pass before it."""
    host_results: HostResults = field(default_factory=dict)
    """By turn and by arguments, so that a callback fires once however often the call is replayed."""

    @property
    def program(self) -> Program:
        return self.executable.program_for(self.arguments)
