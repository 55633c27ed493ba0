"""A compiled program as plain data: a table of slots, and a flat list of steps over them.

A slot is a place for a buffer. A call's table has the program's arguments first, then its fresh
results, then its constants and scratch. A launch names its kernel by a key and its buffers by their
slots. A loop or a branch is one step, followed by the steps inside it, and says where those end:

    0  Launch      fill the state
    1  LoopStep    test_end=2, end=4, trips=200
    2  Launch      the body's first kernel
    3  Launch      and its second
    4  Launch      what comes after the loop

Nothing here refers to a device, a graph or a framework, so a program can be stored and loaded. What
only the checks, the tuner or a build need lies in a side table.

A **general** program has symbolic sizes, and serves a range of them. Calls run it as it is. The checks look at
it `at` the sizes of a call, where it has plain numbers again.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from gingham.base.dtypes import Array, DType
from gingham.base.files import digest
from gingham.graph import binding
from gingham.graph.fragment import Fragment
from gingham.graph.sizes import evaluator, typical, value_of
from gingham.runtime.side_table import SideTable

Slot = int
Swaps = tuple[tuple[Slot, Slot], ...]


class TypedSlot(NamedTuple):
    slot: Slot
    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class KernelKey(NamedTuple):
    """What it takes to choose a fragment's kernel and find it in the cache, without the fragment."""

    watched: str
    unwatched: str
    """The keys of the fragment, with and without the sentinel."""
    built_ins: tuple[str, ...]
    """What it takes from the driver that gingham can do without: functions, and matrix units."""
    work: int
    """In arithmetic operations, with memory traffic counted as what it costs."""
    needs: str
    """What the target would need to run it, if anything."""
    is_sweep: bool
    """It is one map, reduction or scatter."""


@dataclass(frozen=True, eq=False)
class Launch:
    number: int
    kernel: KernelKey
    inputs: Sequence[TypedSlot]
    outputs: Sequence[TypedSlot]
    arguments: Sequence[Slot]
    """As the kernel takes them. An input that it overwrites is given only as that output."""
    sizes: tuple[int, ...] = ()


@dataclass(frozen=True)
class LoopStep:
    test_end: int
    end: int
    trips: int | None
    predicate: TypedSlot | None
    swaps: Swaps
    """After each trip, what the body wrote becomes what it reads."""
    predicated: bool
    """A trip too many changes nothing, so several can be queued between two tests."""


@dataclass(frozen=True)
class BranchStep:
    selector: TypedSlot
    ends: Sequence[int]


@dataclass(frozen=True, repr=False)
class HostStep:
    function: Callable[..., Sequence[Array]]
    inputs: Sequence[TypedSlot]
    outputs: dict[int, TypedSlot]

    def __repr__(self) -> str:
        return f"HostStep({self.inputs}, {self.outputs})"


Step = Launch | LoopStep | BranchStep | HostStep
LEAST_OVERLAP = 4e9
"""Less work than this is over before a second submission has paid for itself."""


class Cost(NamedTuple):
    launches: int
    work: int
    bytes_held: int


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    steps: Sequence[Step]
    parameters: Sequence[TypedSlot]
    fresh: Sequence[int]
    """The capacity of each buffer that a call hands out."""
    results: Sequence[TypedSlot]
    slots: int
    constants: dict[Slot, Array]
    scratch: Sequence[int]
    """The capacity of each scratch buffer."""
    scratch_of: dict[Slot, int]
    largest: int
    """Bytes in its largest array, whose location is in the side table."""
    side: SideTable
    is_general: bool = False
    margins: Sequence[int] = ()
    """It was compiled for the sizes at which none of these is negative."""

    def __getstate__(self) -> dict[str, object]:
        return {x.name: getattr(self, x.name) for x in fields(self)}

    def serves(self, sizes: Sequence[int]) -> bool:
        return min(self._margins(sizes)) >= 0

    @functools.cached_property
    def _margins(self) -> Callable[[Sequence[int]], tuple[int, ...]]:
        return evaluator([0, *self.margins])

    def fragment(self, launch: Launch) -> Fragment:
        fragment = self.side.fragment(launch.kernel.watched, launch.number)
        return (
            binding.at_sizes(fragment, launch.sizes)
            if launch.sizes and fragment.size_table
            else fragment
        )

    def at(self, sizes: tuple[int, ...]) -> Program:
        if not sizes:
            return self
        typed = functools.cache(lambda x: x._replace(size=value_of(x.size, sizes)))
        key = functools.cache(lambda x: x._replace(work=value_of(x.work, sizes)))

        def bound(x: Step) -> Step:
            if isinstance(x, Launch):
                inputs, outputs = list(map(typed, x.inputs)), list(map(typed, x.outputs))
                return Launch(x.number, key(x.kernel), inputs, outputs, x.arguments, sizes)
            if isinstance(x, LoopStep) and x.trips:
                return replace(x, trips=value_of(x.trips, sizes))
            return x

        fresh, scratch, _ = self.needs_at(sizes)
        return replace(
            self,
            steps=list(map(bound, self.steps)),
            parameters=list(map(typed, self.parameters)),
            results=list(map(typed, self.results)),
            fresh=fresh,
            scratch=scratch,
            largest=value_of(self.largest, sizes),
            side=self.side.at(sizes),
            is_general=False,
        )

    def needs_at(self, sizes: Sequence[int]) -> tuple[Sequence[int], Sequence[int], Cost]:
        """Its `fresh`, its `scratch` and its `cost`."""
        values, count = self._needs(sizes), len(self.fresh)
        return values[:count], values[count:-3], Cost(*values[-3:])

    @functools.cached_property
    def _needs(self) -> Callable[[Sequence[int]], tuple[int, ...]]:
        return evaluator([*self.fresh, *self.scratch, *self.cost])

    @functools.cached_property
    def bytes_needed(self) -> int:
        return sum(map(typical, (*self.scratch, *self.fresh)))

    @functools.cached_property
    def launches(self) -> list[Launch]:
        return self.launches_in(0, len(self.steps))

    def launches_in(self, start: int, stop: int) -> list[Launch]:
        return [x for x in self.steps[start:stop] if isinstance(x, Launch)]

    @functools.cached_property
    def is_straight(self) -> bool:
        """All its steps are launches."""
        return len(self.steps) == len(self.launches)

    @functools.cached_property
    def cost(self) -> Cost:
        """Of one call. A loop may cost anything."""
        work = sum(x.kernel.work for x in self.launches)
        work = work if self.is_straight else sys.maxsize
        held = sum(self.fresh) + sum(x.nbytes for x in self.parameters)
        return Cost(max(len(self.launches), 1), work, held)

    @functools.cached_property
    def work(self) -> int:
        """Of one call, roughly. Every branch counts, and a loop without a known end counts once."""
        trips = [1] * len(self.steps)
        for at, step in enumerate(self.steps):
            if isinstance(step, LoopStep):
                trips[at : step.end] = [n * typical(step.trips or 1) for n in trips[at : step.end]]
        pairs = zip(trips, self.steps, strict=True)
        return sum(n * typical(step.kernel.work) for n, step in pairs if isinstance(step, Launch))

    @functools.cached_property
    def early_results(self) -> dict[Slot, int]:
        """For each result that is ready with much work still to do, the step after it."""
        ready, work, loop_end, trips = {}, 0, 0, 1
        for at, step in enumerate(self.steps):
            if isinstance(step, LoopStep) and at >= loop_end:
                loop_end, trips = step.end, typical(step.trips or 1)
            elif isinstance(step, Launch):
                work += typical(step.kernel.work) * (trips if at < loop_end else 1)
                is_early = at >= loop_end and self.work - work >= max(self.work / 4, LEAST_OVERLAP)
                ready.update({x.slot: (at + 1) * is_early for x in step.outputs})
        return {x.slot: ready[x.slot] for x in self.results if ready.get(x.slot)}

    @functools.cached_property
    def moving(self) -> set[Slot]:
        """The slots that hold a different buffer from one launch to the next."""
        return set(range(len(self.parameters) + len(self.fresh))) | self._swapped

    @property
    def _swapped(self) -> set[Slot]:
        loops = (x for x in self.steps if isinstance(x, LoopStep))
        return {slot for loop in loops for pair in loop.swaps for slot in pair}

    @functools.cached_property
    def stretch_ends(self) -> list[int]:
        """For each step, the first from there on that is no launch."""
        ends = [len(self.steps)]
        for number in reversed(range(len(self.steps))):
            ends.append(ends[-1] if isinstance(self.steps[number], Launch) else number)
        return ends[::-1]

    @functools.cached_property
    def waves(self) -> list[int]:
        """For each launch, the first of its wave: a run in which none writes what another uses."""
        homes = {slot: self.slots + number for slot, number in self.scratch_of.items()}
        # Which buffer a swapped slot holds depends on the trips, so all those count as one.
        swapped = {homes.get(slot, slot) for slot in self._swapped}

        def buffers(arrays: Sequence[TypedSlot]) -> set[int]:
            return {-1 if x in swapped else x for x in (homes.get(y.slot, y.slot) for y in arrays)}

        waves, first, used, written = [], 0, set[int](), set[int]()
        for launch in self.launches:
            reads, writes = buffers(launch.inputs), buffers(launch.outputs)
            if reads & written or writes & used:
                first, used, written = launch.number, set(), set()
            used |= reads | writes
            written |= writes
            waves.append(first)
        return waves

    @functools.cached_property
    def calls_host(self) -> bool:
        return any(isinstance(x, HostStep) for x in self.steps)

    @functools.cached_property
    def reads_back(self) -> bool:
        """The host acts on what the device has computed, before the call is over."""
        return any(
            x.trips is None if isinstance(x, LoopStep) else not isinstance(x, Launch)
            for x in self.steps
        )

    @functools.cached_property
    def key(self) -> str:
        """Equal for programs that give a driver the same work."""
        steps = [
            (x.kernel.watched, x.arguments) if isinstance(x, Launch) else x for x in self.steps
        ]
        return digest(steps, self.scratch_of)
