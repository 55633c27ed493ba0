"""A program bound to a device: its kernels, and the buffers that never change."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gingham.base.dtypes import U32, Array
from gingham.devices.driver import Buffer, Fence, KernelBinding, Replay, Start
from gingham.runtime.compiled_kernel import CompiledKernel
from gingham.runtime.device import Device
from gingham.runtime.memory import Allocation, capacity_for
from gingham.runtime.program import Launch, Program, Slot, Swaps

_buffer_of = operator.attrgetter("buffer")

HostResults = dict[tuple[int, bytes], Sequence[Array]]


class Executable:
    def __init__(
        self,
        program: Program,
        device: Device,
        intermediates: Iterable[int] = (),
        reads_early: bool = False,
    ) -> None:
        self.name, self.program, self.device = program.name, program, device
        if not device.pool.fits(capacity := capacity_for(program.largest)):
            raise device.pool.too_large(capacity, f"The result of {program.side.largest}")
        self.kernels: list[CompiledKernel | None] = [None] * len(program.launches)
        """None where the host does the work."""
        self.revision, self.is_whole = -1, False
        """That of the repairs when it last got its kernels, and whether each launch has one."""
        self.generation = 0
        """Changes with its kernels and its scratch."""
        self.unaudited: set[int] = set()
        """Launches whose present kernels have not been on trial."""
        self.intermediates = {program.results[n].slot for n in intermediates}
        """Results that only the next part of the user's program sees. An infinity there is no news."""
        self.reads_early, self.milestone = reads_early, 0
        """If so, results that are made before the step `milestone` can be read while the rest still runs."""
        self.bytes_needed = sum(program.scratch) + sum(program.fresh)
        self.scratch: list[Allocation] = []
        self._constants = {slot: device.upload(x) for slot, x in program.constants.items()}
        self._first_resident = len(program.parameters) + len(program.fresh)
        fresh = range(len(program.parameters), self._first_resident)
        self._returns_fresh = [x.slot for x in program.results] == list(fresh)
        self._resident: list[Buffer] | None = None
        self._tables: dict[tuple[int, ...], Allocation] = {}
        """The constants of its generic kernels."""
        self._starts: dict[int, Start] = {}
        self._replays: dict[tuple[int, int], Replay] = {}

    def install(self, kernels: Sequence[CompiledKernel | None]) -> None:
        for number, (old, new) in enumerate(zip(self.kernels, kernels, strict=True)):
            if new is not old:
                (self.unaudited.add if new else self.unaudited.discard)(number)
                self._starts.pop(number, None)
                self._replays.clear()
                self.kernels[number] = new
                self.generation += 1
        self.revision, self.is_whole = self.device.repairs.revision, all(kernels)

    def bind(
        self, launch: Launch, kernel: CompiledKernel, own: Mapping[Slot, Buffer] | None = None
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
        work = launch.kernel.work * driver.can_split(kernel.source)
        return driver.bind(
            KernelBinding(kernel.program, name, kernel.groups, size, fixed, moving, work)
        )

    def start_of(self, launch: Launch) -> Start:
        if launch.number not in self._starts:
            kernel = self.kernels[launch.number]
            assert kernel
            self._starts[launch.number] = self.bind(launch, kernel)
        return self._starts[launch.number]

    def replay_of(self, start: int, stop: int, swaps: Swaps) -> Replay:
        """For steps that are all launches with a kernel."""
        if (start, stop) not in self._replays:
            assert self.device.kernel_cache
            launches, waves = self.program.launches_in(start, stop), self.program.waves
            starts, driver = list(map(self.start_of, launches)), self.device.kernel_cache.driver
            overlapping = {n for n, x in enumerate(launches) if waves[x.number] < x.number}
            self._replays[start, stop] = driver.prepare(starts, swaps, overlapping)
        return self._replays[start, stop]

    def release_scratch(self) -> None:
        self.scratch, self._resident, self._starts, self._replays = [], None, {}, {}
        self.generation += 1

    def with_scratch(self, scratch: list[Allocation]) -> Executable:
        """The same kernels and constants, for as long as the generation lasts."""
        other = copy.copy(self)
        if scratch is not self.scratch:
            other.scratch, other._resident, other._starts, other._replays = scratch, None, {}, {}
        return other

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
        fresh = list(map(self.device.pool.take, program.fresh))
        moving = [*arguments, *fresh]
        results = (
            fresh[:]
            if self._returns_fresh
            else [moving[n] if n < count else self._constants[n] for n, _, _ in program.results]
        )
        return Call(self, arguments, fresh, self.table_for(moving), results, self.generation)

    def rebind(self, call: Call) -> None:
        """For a call of an earlier generation, some of whose buffers may be gone or retired."""
        for allocation in call.fresh:
            self.device.pool.renew(allocation)
        call.table = self.table_for([*call.arguments, *call.fresh])
        call.generation = self.generation


@dataclass(eq=False, slots=True)
class Call:
    """Arguments are never written, donated or not, so a call can be run again."""

    executable: Executable
    arguments: Sequence[Allocation]
    fresh: list[Allocation]
    table: list[Buffer]
    results: list[Allocation]
    generation: int
    number: int = 0
    ran_twice: bool = False
    milestone: tuple[int, Fence] | None = None
    """A step, and the mark in the queue just before it."""
    scrubbed: Sequence[Allocation] = ()
    """Buffers through which test patterns pass before it."""
    host_results: HostResults = field(default_factory=dict)
    """By turn and by arguments, so that a callback fires once however often the call is replayed."""
