"""Turns a schedule into steps over a table of buffers, and works out which can share memory."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gingham.base.dtypes import Array, DType
from gingham.graph.fragment import Fragment, in_place
from gingham.graph.nodes import Case, Constant, HostCall, Node, Result, While
from gingham.passes.ownership import origin, source_of, updates_in_place
from gingham.passes.pipeline import Nested, Schedule, Task
from gingham.runtime.memory import capacity_for

Slot = int
"""A place in a call's table of buffers."""


@dataclass(frozen=True)
class Held:
    """An array in a slot."""

    slot: Slot
    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Launch:
    number: int
    fragment: Fragment
    inputs: list[Held]
    outputs: list[Held]

    @property
    def arguments(self) -> list[Slot]:
        held = dict(
            zip(
                [*self.fragment.inputs, *self.fragment.outputs],
                self.inputs + self.outputs,
                strict=True,
            )
        )
        return [held[node].slot for node in self.fragment.arguments]


@dataclass(frozen=True)
class Loop:
    trips: int | None
    condition: list[Step]
    predicate: Held | None
    body: list[Step]
    swaps: list[tuple[Slot, Slot]]
    """After each trip, what the body wrote becomes what it reads."""


@dataclass(frozen=True)
class Branch:
    selector: Held
    branches: list[list[Step]]


@dataclass(frozen=True)
class HostStep:
    function: Callable[..., Sequence[Array]]
    inputs: list[Held]
    outputs: dict[int, Held]


Step = Launch | Loop | Branch | HostStep


@dataclass
class Plan:
    """The table holds the program's arguments, then its fresh results, then everything else."""

    steps: list[Step] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    parameters: Sequence[Node] = ()
    fresh: list[int] = field(default_factory=list)
    """The capacity of each buffer that a call hands out."""
    results: list[Held] = field(default_factory=list)
    slots: int = 0
    constants: dict[Slot, Array] = field(default_factory=dict)
    scratch: list[int] = field(default_factory=list)
    """The capacity of each scratch buffer."""
    scratch_of: dict[Slot, int] = field(default_factory=dict)
    swapped: set[Slot] = field(default_factory=set)
    largest: Node | None = None
    calls_host: bool = False

    @property
    def arguments(self) -> int:
        return len(self.parameters)

    def moves(self, slot: Slot) -> bool:
        """It is a different buffer from one launch to the next."""
        return slot < self.arguments + len(self.fresh) or slot in self.swapped


def make_plan(schedule: Schedule) -> Plan:
    return _Planner().plan(schedule)


@dataclass
class _Life:
    capacity: int
    start: int
    end: int


class _Planner:
    def __init__(self) -> None:
        self.result = Plan()
        self.clock = 0
        self.lives: dict[Slot, _Life] = {}
        self.twins: list[tuple[Slot, Slot]] = []

    def plan(self, schedule: Schedule) -> Plan:
        plan, graph = self.result, schedule.graph
        slots = {node: number for number, node in enumerate(graph.parameters)}
        plan.parameters = graph.parameters
        for node in map(origin, graph.results):
            if node not in slots and not isinstance(node.op, Constant):
                slots[node] = len(slots)
                plan.fresh.append(capacity_for(node.nbytes))
                self._note_size(node)
        plan.slots = len(slots)
        plan.steps = self._steps(schedule, slots)
        plan.results = [self._held(node, slots) for node in graph.results]
        self._share_scratch()
        return plan

    def _note_size(self, node: Node) -> None:
        if self.result.largest is None or node.nbytes > self.result.largest.nbytes:
            self.result.largest = node

    def _new_slot(self, node: Node) -> Slot:
        slot, self.result.slots = self.result.slots, self.result.slots + 1
        if isinstance(node.op, Constant):
            self.result.constants[slot] = node.values
        else:
            self.lives[slot] = _Life(capacity_for(node.nbytes), self.clock, self.clock)
        self._note_size(node)
        return slot

    def _held(self, node: Node, slots: dict[Node, Slot]) -> Held:
        """Notes that the node's buffer is in use now, and gives it one if it has none."""
        if node not in slots:
            slots[node] = slots[node.operands[0]] if in_place(node) else self._new_slot(node)
        if life := self.lives.get(slots[node]):
            life.end = self.clock
        return Held(slots[node], node.dtype, node.size)

    def _steps(self, schedule: Schedule, slots: dict[Node, Slot]) -> list[Step]:
        results_of: dict[Node, dict[int, Node]] = {}
        for node in schedule.graph.nodes:
            if isinstance(node.op, Result):
                results_of.setdefault(node.operands[0], {})[node.op.number] = node
        steps: list[Step] = []
        for step in schedule.steps:
            self.clock += 1
            if isinstance(step, Task):
                inputs, outputs = (
                    [self._held(x, slots) for x in xs] for xs in (step.inputs, step.outputs)
                )
                self.result.launches.append(
                    Launch(len(self.result.launches), step.fragment, inputs, outputs)
                )
                steps.append(self.result.launches[-1])
            else:
                steps.append(self._control(step, results_of[step.node], slots))
        return steps

    def _control(self, step: Nested, results: dict[int, Node], slots: dict[Node, Slot]) -> Step:
        node = step.node
        operands = [self._held(operand, slots) for operand in node.operands]
        made: Step
        if isinstance(node.op, HostCall):
            self.result.calls_host = True
            made = HostStep(
                node.op.function, operands, {n: self._held(x, slots) for n, x in results.items()}
            )
        elif isinstance(node.op, Case):
            made = self._branch(step, operands, results, slots)
        else:
            made = self._loop(step, [operand.slot for operand in operands])
            slots.update({result: operands[number].slot for number, result in results.items()})
        self.clock += 1
        for used in (*node.operands, *results.values()):
            self._held(used, slots)
        return made

    def _region(
        self, region: Schedule, given: Sequence[Slot], wanted: dict[int, Slot]
    ) -> tuple[list[Step], dict[Node, Slot]]:
        slots = dict(zip(region.graph.parameters, given, strict=True))
        slots |= {source_of(region.graph.results[number]): slot for number, slot in wanted.items()}
        return self._steps(region, slots), slots

    def _branch(
        self, step: Nested, operands: list[Held], results: dict[int, Node], slots: dict[Node, Slot]
    ) -> Branch:
        wanted = {number: self._held(result, slots).slot for number, result in results.items()}
        captured = [operand.slot for operand in operands[1:]]
        return Branch(
            operands[0], [self._region(region, captured, wanted)[0] for region in step.regions]
        )

    def _loop(self, step: Nested, given: list[Slot]) -> Loop:
        op, (condition, body) = step.node.op, step.regions
        assert isinstance(op, While)
        spares = {
            n: self._new_slot(x)
            for n, x in enumerate(op.body.results)
            if not updates_in_place(op.body, n)
        }
        swaps = [(given[number], spare) for number, spare in spares.items()]
        self.twins += swaps
        self.result.swapped.update(*swaps)
        test: list[Step] = []
        predicate = None
        if op.trips is None:
            test, slots = self._region(condition, given, {})
            predicate = self._held(op.condition.results[0], slots)
        return Loop(op.trips, test, predicate, self._region(body, given, spares)[0], swaps)

    def _share_scratch(self) -> None:
        """Gives each slot the smallest free buffer that holds it, or enlarges a nearly large enough one."""
        for (
            first,
            second,
        ) in self.twins:  # A carried value may be in either, for as long as it lives.
            self.lives[second] = self.lives[first]
        capacities = self.result.scratch
        free: list[tuple[int, int]] = []
        busy: list[tuple[int, int]] = []
        for slot, life in sorted(self.lives.items(), key=lambda item: item[1].start):
            while busy and busy[0][0] < life.start:
                buffer = heapq.heappop(busy)[1]
                bisect.insort(free, (capacities[buffer], buffer))
            place = bisect.bisect_left(free, (life.capacity, 0))
            if place < len(free) and free[place][0] <= 4 * life.capacity:
                buffer = free.pop(place)[1]
            elif place and 2 * free[place - 1][0] >= life.capacity:
                buffer = free.pop(place - 1)[1]
                capacities[buffer] = life.capacity
            else:
                buffer = len(capacities)
                capacities.append(life.capacity)
            self.result.scratch_of[slot] = buffer
            heapq.heappush(busy, (life.end, buffer))
