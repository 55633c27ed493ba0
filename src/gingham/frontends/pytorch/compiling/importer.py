"""Turns a trace into a graph.

Each storage has a slot, which holds the node of its present value. An operation in place puts another node
there, so the graph itself writes nothing.
"""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gingham.base.dtypes import BOOL, I32, I64, U8, Array, DType, is_float
from gingham.base.errors import NotOnDeviceError
from gingham.frontends.pytorch.compiling import views
from gingham.frontends.pytorch.compiling.memory_order import MemoryOrder
from gingham.frontends.pytorch.compiling.plans import Plan
from gingham.frontends.pytorch.compiling.scalars import ScalarPattern
from gingham.frontends.pytorch.compiling.traces import Trace
from gingham.frontends.pytorch.rules.table import IN_RANGE, AtenOp, Complaint, Limit, Number, fitted
from gingham.frontends.pytorch.rules.tabulation import Tabulation
from gingham.frontends.pytorch.storage import Layout
from gingham.graph.index import ZERO
from gingham.graph.location import Argument, Location
from gingham.graph.lowering import control
from gingham.graph.nodes import Elementwise, Graph, Node, Parameter, SizeTable, ancestors, view
from gingham.graph.sizes import typical
from gingham.graph.tensor import Tensor, full, stack, where


class Interface(NamedTuple):
    """What a caller must know of a program, besides its trace."""

    inputs: list[int]
    """The slots that it reads. After them it takes an array of numbers for each type."""
    numbers: dict[DType, list[int]]
    complaints: list[tuple[int, Complaint]]
    """With its step. If there are any, the last result says which is due, and the value at fault."""
    tabulations: list[Tabulation]
    """Their arrays come after the numbers."""

    def scalars(self, numbers: Sequence[Any]) -> list[Array]:
        with np.errstate(over="ignore"):
            return [
                np.array([numbers[x] for x in places], float if is_float(dtype) else I64).astype(
                    dtype
                )
                for dtype, places in self.numbers.items()
            ]


def import_trace(trace: Trace, pattern: ScalarPattern, symbols: int = 0) -> tuple[Graph, Interface]:
    """If its sizes are in so many `symbols`, the graph takes their table last."""
    importer = _TraceImporter(trace.inputs, pattern)
    for step, (plan, slots) in enumerate(zip(trace.plans, trace.slots, strict=True)):
        importer.lower(step, plan, slots, trace.guarded[step])
        importer.settle(plan.written(slots))
    return importer.finish(trace.outputs, symbols)


def try_rule(plan: Plan, numbers: Sequence[Any]) -> Plan:
    """Lowers one operation alone, to learn whether its rule applies, and what it writes and guards."""
    cells = len(plan.operands)
    importer = _TraceImporter(range(cells), ScalarPattern(numbers, range(len(numbers))))
    writes, limits = importer.lower(0, plan, range(cells + len(plan.results)), True)
    return dataclasses.replace(plan, writes=writes, limits=limits, guards=len(importer.complaints))


class _TraceImporter:
    def __init__(self, inputs: Sequence[int], pattern: ScalarPattern) -> None:
        self.inputs, self.pattern, self.places = set(inputs), pattern, itertools.count()
        self.flats: dict[int, Tensor] = {}
        self.parameters: dict[int, Node] = {}
        self.scalars: dict[DType, dict[int, Node]] = {}
        self.complaints: list[tuple[int, Complaint]] = []
        self.tables: dict[Tabulation, list[Node]] = {}
        self.repeated: dict[Node, Node] = {}
        self.alarm = full((2,), 0, I64)
        self.order, self.here = MemoryOrder(), Location("")
        self.versions: Counter[int] = Counter()
        self.computed: set[object] = set()

    def lower(
        self, step: int, plan: Plan, slots: Sequence[int], is_guarded: bool
    ) -> tuple[list[int], list[tuple[int, Limit]]]:
        """Returns which of its cells it has written, and which have limits."""
        operator, unused = plan.operator, iter(slots)
        assert operator.rule
        self.here = Location(operator.name.removeprefix("_foreach").strip("_"), str(step))
        operands: list[tuple[Any, int, Layout, Number]] = []
        is_repeat = self._is_repeat(plan, slots)

        def tensor(layout: Layout, name: str) -> Any:
            slot, offset = next(unused), self._number(int)
            x = views.read(self._flat(slot, layout, name), layout, offset)
            x = control.barrier(x) if is_repeat and isinstance(x, Tensor) else x
            operands.append((x, slot, layout, offset))
            return x

        arguments = operator.in_order(*operator.call_of(plan.signature, tensor, self._number))
        types = [x and (x.shape, views.dtype_of(x)) for x in plan.results]
        strides = {id(x): layout.strides for x, _, layout, _ in operands}
        op = AtenOp(types, strides, plan.signature[1] == "tf32")
        values = operator.rule.lower(op, arguments, operator.is_in_place)
        writes = []
        cell_of = {id(x[0]): cell for cell, x in enumerate(operands)}
        for target, value in op.writes:
            if id(target) not in cell_of:
                raise NotOnDeviceError("it writes to a tensor on the CPU")
            _, slot, layout, offset = operands[cell := cell_of[id(target)]]
            value = fitted(value, layout.shape, views.dtype_of(layout))
            if layout.dtype == torch.bool and not views.is_whole(layout):
                # The rest of its storage may be bytes of another type.
                layout, value = layout._replace(dtype=torch.uint8), fitted(value, layout.shape, U8)
            self.flats[slot] = views.written(self._flat(slot, layout, ""), layout, offset, value)
            self.versions[slot] += 1
            writes.append(cell)
        for result, value in zip(plan.results, values, strict=True):
            if result:
                self.flats[next(unused)] = self._new(result, value)
        for complaint, value in op.guards if is_guarded else ():
            self.complaints.append((step, complaint))
            is_first = value.ne(IN_RANGE) & self.alarm.slice(range(1)).eq(0)
            own = stack([full((), len(self.complaints), I64), value])
            self.alarm = where(is_first, own, self.alarm)
        for tabulation, tables in op.tabulations:
            nodes = [x.node for x in tables]
            for node in nodes:
                node.locate(self.here)
            self.repeated |= zip(nodes, self.tables.setdefault(tabulation, nodes), strict=True)
        holders = {x.node: cell for cell, (x, *_) in enumerate(operands) if isinstance(x, Tensor)}
        return writes, [(holders[x.node], limit) for x, limit in op.limits if x.node in holders]

    def _is_repeat(self, plan: Plan, slots: Sequence[int]) -> bool:
        """Work that a script does twice is a checkpoint's, and merging the two would undo its saving."""
        cells = slots[: len(plan.operands)]
        work = plan, *((slot, self.versions[slot]) for slot in cells)
        is_repeat = work in self.computed and plan.operator.name != "clone"
        self.computed.add(work)
        return is_repeat

    def _new(self, layout: Layout, value: Any) -> Tensor:
        if not layout.nbytes:
            return full((0,), 0, views.flat_type(layout)[0])
        if not views.is_whole(layout):
            raise NotOnDeviceError("its result has gaps")
        return views.flattened(layout, fitted(value, layout.shape, views.dtype_of(layout)))

    def _flat(self, slot: int, layout: Layout, name: str) -> Tensor:
        dtype, size = views.flat_type(layout)
        if slot in self.flats:
            return views.reinterpreted(self.flats[slot], dtype)
        if slot not in self.inputs or not size:
            return full((size,), 0, dtype)
        strides = list(map(typical, layout.strides))
        is_plain = math.prod(layout.shape) == size and strides == sorted(strides, reverse=True)
        shape = layout.shape if is_plain else (size,)
        named = Argument(self.here.op, self.here.raw, name=name, shape=shape)
        # Booleans come in as bytes, which another view may need whole.
        self.parameters[slot] = Node(Parameter(-1), (), U8 if dtype == BOOL else dtype, size, named)
        self.flats[slot] = Tensor(self.parameters[slot], (size,))
        return views.reinterpreted(self.flats[slot], dtype)

    def _number(self, kind: Any) -> Number:
        place = next(self.places)
        value = self.pattern.first[place]
        if isinstance(value, complex):
            raise NotOnDeviceError("it takes a complex scalar")
        if self.pattern.is_constant(place):
            return Number(kind, known=value)
        return Number(kind, functools.partial(self._scalar, self.pattern.sources[place]))

    def _scalar(self, place: int, dtype: DType) -> Tensor:
        """It stands in for an element of an array whose size is not known yet."""
        node = Node(Parameter(-1), (), dtype, 1, self.here)
        return Tensor(self.scalars.setdefault(dtype, {}).setdefault(place, node), ())

    def settle(self, slots: Sequence[int]) -> None:
        """Gives the new nodes their location and their order in memory, before a later rule sees them."""
        roots = [self.flats[x].node for x in slots] + [self.alarm.node]
        new: dict[Node, Node] = {}
        is_fused = self.here.op.startswith("fused")  # A finding should say which of its many steps.
        for node in sorted(ancestors(roots, lambda x: bool(x.location)), key=lambda x: x.serial):
            name = node.op.name if is_fused and isinstance(node.op, Elementwise) else None
            node.locate(Location(name, self.here.raw) if name else self.here)
            new[node] = self.order.rebuilt(node, [new.get(x, x) for x in node.operands])
        for slot in dict.fromkeys(slots):
            flat = self.flats[slot]
            self.flats[slot] = Tensor(new.get(flat.node, flat.node), flat.shape)
        self.alarm = Tensor(new.get(self.alarm.node, self.alarm.node), (2,))

    def finish(self, outputs: Sequence[int], symbols: int) -> tuple[Graph, Interface]:
        roots = [self.flats[x].node for x in outputs]
        roots += [self.alarm.node] * bool(self.complaints)
        needed = set(ancestors(roots))
        given: dict[Node, Node] = {}
        inputs = [slot for slot, node in self.parameters.items() if node in needed]
        for number, slot in enumerate(inputs):
            given[self.parameters[slot]] = self.parameters[slot].changed(Parameter(number))
        parameters = list(given.values())
        for dtype, nodes in self.scalars.items():
            named = Argument("the program", "0", name="scalars", shape=(len(nodes),))
            parameters.append(Node(Parameter(len(parameters)), (), dtype, len(nodes), named))
            for number, node in enumerate(nodes.values()):
                given[node] = view(parameters[-1], ZERO + number, 1, node.location)
        for node in itertools.chain(*self.tables.values()):
            parameters.append(given.setdefault(node, node.changed(Parameter(len(parameters)))))
        given |= {node: given[first] for node, first in self.repeated.items()}
        parameters += [Node(SizeTable(len(parameters)), (), I32, symbols)] * bool(symbols)
        numbers = {dtype: list(nodes) for dtype, nodes in self.scalars.items()}
        interface = Interface(inputs, numbers, self.complaints, list(self.tables))
        return Graph(parameters, Graph((), roots).inlined(given)), interface
