"""Turns a schedule into a program: gives each kept node a slot, and lets slots share memory.

A slot lives from the step that first writes it to the last that reads it. One that is used inside a
loop lives until the loop ends. Slots whose lives do not overlap may have the same scratch buffer.
"""

import bisect
import functools
import heapq
from collections.abc import Container, Sequence
from dataclasses import dataclass

from gingham.base.dtypes import Array, is_float
from gingham.base.target import Target
from gingham.graph.fragment import Fragment, in_place
from gingham.graph.nodes import Case, Constant, Graph, HostCall, Node, Result, SizeTable, While
from gingham.graph.sizes import maximum, typical
from gingham.kernels.generate import assume_within_limits, converts_float16, obstacle
from gingham.kernels.variant import FLOAT16, MATRIX_UNITS, OWN_BUILT_IN
from gingham.passes.ownership import origin, source_of, updates_in_place
from gingham.passes.pipeline import Nested, Schedule, Task, schedule_program
from gingham.runtime.memory import capacity_for
from gingham.runtime.program import (
    BranchStep,
    HostStep,
    KernelKey,
    Launch,
    LoopStep,
    Program,
    Slot,
    Step,
    TypedSlot,
)
from gingham.runtime.side_table import SideTable

OPERATIONS_PER_BYTE = 16
"""About what a GPU could have computed while it moves one."""


def compile_graph(
    graph: Graph, name: str, target: Target, watch: bool = True, unwatched: Container[int] = ()
) -> Program:
    """With `watch`, the sentinel looks at the program's results, but for the `unwatched`."""
    return plan(schedule_program(graph, target, watch, unwatched), name, target)


def plan(schedule: Schedule, name: str, target: Target) -> Program:
    return _Planner(target).plan(schedule, name)


def key_of(fragment: Fragment, target: Target) -> KernelKey:
    built_ins = (
        name
        for name, node in fragment.operations()
        if name in OWN_BUILT_IN and is_float(node.dtype)
    )
    factors = [part.narrow_factors for part in fragment.parts if part.narrow_factors is not None]
    units = (name for name, dtype in MATRIX_UNITS.items() if dtype in factors)
    return KernelKey(
        fragment.key,
        fragment.unwatched.key,
        tuple(sorted({*built_ins, *units, *[FLOAT16] * converts_float16(fragment, target)})),
        fragment.arithmetic + OPERATIONS_PER_BYTE * fragment.traffic,
        found[1] if (found := obstacle(fragment, target)) else "",
        [part.kind for part in fragment.parts] in (["map"], ["reduce"]),
    )


@dataclass
class _Life:
    nbytes: int
    start: int
    end: int

    @property
    def capacity(self) -> int:
        return capacity_for(typical(self.nbytes))


class _Planner:
    def __init__(self, target: Target) -> None:
        self.target, self.clock, self.slots = target, 0, 0
        self.steps: dict[int, Step] = {}
        """By their numbers. A loop or a branch is filled in after the steps inside it."""
        self.next_step = 0
        self.fragments: list[Fragment] = []
        self.keys: dict[str, KernelKey] = {}
        self.constants: dict[Slot, Array] = {}
        self.placed: list[Node] = []
        self.lives: dict[Slot, _Life] = {}
        self.table: dict[Node, Slot] = {}
        """That of the sizes, which kernels in every region read."""
        self.twins: list[tuple[Slot, Slot]] = []

    def plan(self, schedule: Schedule, name: str) -> Program:
        graph = schedule.graph
        slots = {node: number for number, node in enumerate(graph.parameters)}
        for node in map(origin, graph.results):
            if node not in slots and not isinstance(node.op, Constant):
                slots[node] = len(slots)
                self.placed.append(node)
        self.slots, fresh = len(slots), [capacity_for(x.nbytes) for x in self.placed]
        self.table = {x: slots[x] for x in graph.parameters if isinstance(x.op, SizeTable)}
        self._add_steps(schedule, slots)
        results = [self._use(node, slots) for node in graph.results]
        largest = max(self.placed, key=lambda x: typical(x.nbytes), default=Node(Constant(b"")))
        return Program(
            name,
            [self.steps[number] for number in range(self.next_step)],
            [self._use(node, slots) for node in graph.parameters],
            fresh,
            results,
            self.slots,
            self.constants,
            *self._share_scratch(),
            largest.nbytes,
            SideTable(self.fragments, [x.location for x in graph.parameters], largest.location),
            is_general=bool(self.table),
        )

    def _new_slot(self, node: Node) -> Slot:
        slot, self.slots = self.slots, self.slots + 1
        if isinstance(node.op, Constant):
            self.constants[slot] = node.values
        else:
            self.lives[slot] = _Life(node.nbytes, self.clock, self.clock)
        self.placed.append(node)
        return slot

    def _use(self, node: Node, slots: dict[Node, Slot]) -> TypedSlot:
        """Notes that the node's buffer is in use now, and gives it one if it has none."""
        if node not in slots:
            slots[node] = slots[node.operands[0]] if in_place(node) else self._new_slot(node)
        if life := self.lives.get(slots[node]):
            life.end = self.clock
        return TypedSlot(slots[node], node.dtype, node.size)

    def _add_steps(self, schedule: Schedule, slots: dict[Node, Slot]) -> None:
        results_of: dict[Node, dict[int, Node]] = {}
        for node in schedule.graph.nodes:
            if isinstance(node.op, Result):
                results_of.setdefault(node.operands[0], {})[node.op.number] = node
        for step in schedule.steps:
            self.clock += 1
            number, self.next_step = self.next_step, self.next_step + 1
            if isinstance(step, Task):
                self.steps[number] = self._launch(step, slots)
            else:
                self.steps[number] = self._control(step, results_of[step.node], slots)

    def _launch(self, task: Task, slots: dict[Node, Slot]) -> Launch:
        inputs, outputs = ([self._use(x, slots) for x in xs] for xs in (task.inputs, task.outputs))
        self.fragments.append(fragment := task.fragment)
        if fragment.key not in self.keys:
            self.keys[fragment.key] = key_of(fragment, self.target)
            if fragment.size_table:
                assume_within_limits(fragment, self.target)
        typed = dict(zip([*fragment.inputs, *fragment.outputs], inputs + outputs, strict=True))
        arguments = [typed[node].slot for node in fragment.arguments]
        return Launch(len(self.fragments) - 1, self.keys[fragment.key], inputs, outputs, arguments)

    def _control(self, step: Nested, results: dict[int, Node], slots: dict[Node, Slot]) -> Step:
        node = step.node
        operands = [self._use(operand, slots) for operand in node.operands]
        made: Step
        if isinstance(node.op, HostCall):
            outputs = {n: self._use(x, slots) for n, x in results.items()}
            made = HostStep(node.op.function, operands, outputs)
        elif isinstance(node.op, Case):
            made = self._branch(step, operands, results, slots)
        else:
            made = self._loop(step, [operand.slot for operand in operands])
            slots.update({result: operands[number].slot for number, result in results.items()})
        self.clock += 1
        for used in (*node.operands, *results.values()):
            self._use(used, slots)
        return made

    def _add_region(
        self, region: Schedule, given: Sequence[Slot], wanted: dict[int, Slot]
    ) -> dict[Node, Slot]:
        slots = dict(zip(region.graph.parameters, given, strict=True)) | self.table
        slots |= {source_of(region.graph.results[number]): slot for number, slot in wanted.items()}
        self._add_steps(region, slots)
        return slots

    def _branch(
        self,
        step: Nested,
        operands: list[TypedSlot],
        results: dict[int, Node],
        slots: dict[Node, Slot],
    ) -> BranchStep:
        wanted = {number: self._use(result, slots).slot for number, result in results.items()}
        ends = []
        for region in step.regions:
            self._add_region(region, [operand.slot for operand in operands[1:]], wanted)
            ends.append(self.next_step)
        return BranchStep(operands[0], ends)

    def _loop(self, step: Nested, given: list[Slot]) -> LoopStep:
        op, (condition, body) = step.node.op, step.regions
        assert isinstance(op, While)
        spares = {
            n: self._new_slot(x)
            for n, x in enumerate(op.body.results)
            if not updates_in_place(op.body, n)
        }
        swaps = tuple((given[number], spare) for number, spare in spares.items())
        self.twins += swaps
        predicate = None
        if op.trips is None:
            predicate = self._use(op.condition.results[0], self._add_region(condition, given, {}))
        test_end = self.next_step
        self._add_region(body, given, spares)
        return LoopStep(test_end, self.next_step, op.trips, predicate, swaps, op.predicated)

    def _share_scratch(self) -> tuple[list[int], dict[Slot, int]]:
        """Gives each slot the smallest free buffer that holds it, or enlarges a nearly large enough one."""
        # A carried value may be in either, for as long as it lives.
        for first, second in self.twins:
            self.lives[second] = self.lives[first]
        capacities: list[int] = []
        buffers = {}
        free: list[tuple[int, int]] = []
        busy: list[tuple[int, int]] = []
        for slot, life in sorted(self.lives.items(), key=lambda item: item[1].start):
            while busy and busy[0][0] < life.start:
                buffer = heapq.heappop(busy)[1]
                bisect.insort(free, (capacities[buffer], buffer))
            place = bisect.bisect_left(free, (life.capacity, 0))
            if place < len(free) and free[place][0] <= 2 * life.capacity:
                buffer = free.pop(place)[1]
            elif place and 2 * free[place - 1][0] >= life.capacity:
                buffer = free.pop(place - 1)[1]
                capacities[buffer] = life.capacity
            else:
                buffer = len(capacities)
                capacities.append(life.capacity)
            buffers[slot] = buffer
            heapq.heappush(busy, (life.end, buffer))
        held: list[dict[int, None]] = [{} for _ in capacities]
        for slot, buffer in buffers.items():
            held[buffer][self.lives[slot].nbytes] = None
        return [capacity_for(functools.reduce(maximum, x)) for x in held], buffers
