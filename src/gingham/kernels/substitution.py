"""The template for small triangular solves and Cholesky factors, in local memory.

Both are forward substitution. A group keeps some right-hand sides as the columns of a table. Each step
divides one row of the table by its pivot, which finishes it, and then takes multiples of it from the rows
below. For a solve, the pivots and the multiples come from the matrix. For Cholesky, the table is the
transposed factor itself, and they come from the row that has just been finished.
"""

import math
from dataclasses import dataclass

from gingham.base.target import Target, ceil_div, power_of_two_above, power_of_two_below
from gingham.graph.fragment import Part
from gingham.graph.index import Index, unflatten
from gingham.graph.nodes import Cholesky, Node, Solve
from gingham.graph.sizes import typical
from gingham.kernels import scalars
from gingham.kernels.builder import Value
from gingham.kernels.elements import Elements
from gingham.kernels.variant import Variant

GROUP, MOST_SIDES = 256, 16
AT_ONCE = 4
"""An item's updates in one step. All their loads come first, since a compiler cannot move one past a store."""


@dataclass(frozen=True)
class Substitution:
    part: Part
    order: int
    sides: int
    """Of each matrix."""
    columns: int
    """The sides that a group takes."""
    slots: int
    """The matrices that a group takes."""
    stages_matrix: bool
    """Local memory has room for a solve's matrix."""
    padding: int
    """1 if there is room to make each row's length odd, which spreads a column over the banks."""
    group_size: int

    @property
    def node(self) -> Node:
        return self.part.outputs[0].node

    @property
    def matrices(self) -> int:
        return self.node.size // (self.order * self.sides)

    @property
    def groups(self) -> int:
        return ceil_div(self.matrices, self.slots) * ceil_div(self.sides, self.columns)

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        _Table(self, elements, group, item).emit()


class _Table:
    """One group's work. Matrices and sides past the end repeat the last, and are not stored."""

    def __init__(self, plan: Substitution, elements: Elements, group: Index, item: Index) -> None:
        self.plan, self.elements, self.k, self.item = plan, elements, elements.k, item
        self.node, self.is_factor = plan.node, isinstance(plan.node.op, Cholesky)
        block, strip = divmod(group, ceil_div(plan.sides, plan.columns))
        self.first_matrix, self.first_side = block * plan.slots, strip * plan.columns
        self.pitch = plan.slots * plan.columns | plan.padding
        self.table = self.k.local(self.node.dtype, plan.order * self.pitch)
        self.staged = None
        if plan.stages_matrix:
            self.staged = self.k.local(
                self.node.dtype, plan.slots * plan.order * (plan.order | plan.padding)
            )

    def emit(self) -> None:
        k, plan = self.k, self.plan
        shape = (plan.slots, plan.columns, plan.order)
        with k.shared_out("element", math.prod(shape), self.item, AT_ONCE) as number:
            slot, column, row = unflatten(number, shape)
            side = k.at_most("side", self.first_side + column, plan.sides - 1)
            position = (self._matrix(slot) * plan.sides + side) * plan.order + row
            value = self.elements.at(self.node.operands[0], self.node.aligned(position))
            k.store(self.table, self._place(slot, row, column), value)
        if self.staged:
            with k.shared_out("entry", plan.slots * plan.order**2, self.item, AT_ONCE) as number:
                slot, row, column = unflatten(number, (plan.slots, plan.order, plan.order))
                k.store(
                    self.staged,
                    self._staged_place(slot, row, column),
                    self._entry(slot, row, column),
                )
        k.barrier(plan.group_size)
        with k.loop("step", plan.order) as step:
            self._divide(step)
            k.barrier(plan.group_size)
            self._subtract(step)
            k.barrier(plan.group_size)
        with k.shared_out("element", math.prod(shape), self.item, AT_ONCE) as number:
            self._write(*unflatten(number, shape))

    def _place(self, slot: Index, row: Index, column: Index) -> Index:
        return row * self.pitch + slot * self.plan.columns + column

    def _staged_place(self, slot: Index, row: Index, column: Index) -> Index:
        return (slot * self.plan.order + row) * (self.plan.order | self.plan.padding) + column

    def _matrix(self, slot: Index) -> Index:
        return self.k.at_most("matrix", self.first_matrix + slot, self.plan.matrices - 1)

    def _entry(self, slot: Index, row: Index, column: Index) -> Value:
        order = self.plan.order
        return self.elements.at(
            self.node.operands[1], (self._matrix(slot) * order + row) * order + column
        )

    def _multiple(self, slot: Index, row: Index, step: Index) -> Value:
        if self.is_factor:
            return self.k.load(self.table, self._place(slot, step, row))
        if self.staged:
            return self.k.load(self.staged, self._staged_place(slot, row, step))
        return self._entry(slot, row, step)

    def _root(self, pivot: Value) -> Value:
        dtype = self.node.dtype
        root = scalars.apply("sqrt", [pivot], dtype, dtype, self.elements.own)
        return (pivot > 0).choose(root, math.nan)

    def _divide(self, step: Index) -> None:
        """A factor's pivot stays as it is until the end, since other items are reading it."""
        k, plan = self.k, self.plan
        with k.shared_out("column", plan.slots * plan.columns, self.item) as number:
            slot, column = divmod(number, plan.columns)
            with k.when(k.holds([column - step - 1]) if self.is_factor else None):
                pivot, place = self._multiple(slot, step, step), self._place(slot, step, column)
                pivot = self._root(pivot) if self.is_factor else pivot
                k.store(self.table, place, k.load(self.table, place) / pivot)

    def _subtract(self, step: Index) -> None:
        k, plan = self.k, self.plan
        width = plan.slots * plan.columns
        teams = min(max(plan.group_size // width, 1), plan.order)
        at_once = min(ceil_div(plan.order, teams), AT_ONCE) if plan.group_size > 1 else 1
        with k.shared_out("share", teams * width, self.item) as number:
            team, slot, column = unflatten(number, (teams, plan.slots, plan.columns))
            finished = -k.load(self.table, self._place(slot, step, column))
            stride = teams * at_once
            with k.loop("below", plan.order, start=step + 1, step=stride) as first:
                updates = []
                for nth in range(at_once):
                    wanted = first + team + nth * teams
                    is_real = k.position(wanted) < plan.order
                    # Past the last row it reads the finished one, which nobody is writing.
                    row = k.define(
                        "row", is_real.choose(k.position(wanted), k.position(step)), plan.order
                    )
                    place = self._place(slot, row, column)
                    multiple, old = self._multiple(slot, row, step), k.load(self.table, place)
                    updates.append((is_real, place, k.op("multiply_add", multiple, finished, old)))
                for is_real, place, value in updates:
                    with k.when(is_real):
                        k.store(self.table, place, value)

    def _write(self, slot: Index, column: Index, row: Index) -> None:
        k, plan = self.k, self.plan
        value = k.load(self.table, self._place(slot, row, column))
        if self.is_factor:
            distance = k.position(column - row)
            value = (distance > 0).choose(value, distance.eq(0).choose(self._root(value), 0))
        with k.below("matrix", self.first_matrix + slot, plan.matrices) as matrix:
            with k.below("side", self.first_side + column, plan.sides) as side:
                position = (matrix * plan.sides + side) * plan.order + row
                self.elements.store(plan.part.outputs[0], position, value)


def schedule_substitution(part: Part, target: Target, variant: Variant) -> Substitution:
    node = part.outputs[0].node
    op, room = node.op, target.local_bytes // node.dtype.itemsize
    assert isinstance(op, Solve | Cholesky)
    order, sides = (op.length, op.sides) if isinstance(op, Solve) else (op.order, op.order)
    columns = min(typical(sides), MOST_SIDES) if isinstance(op, Solve) else sides
    stages = isinstance(op, Solve) and order * (columns + order) <= room
    size, matrices = variant.team(target, GROUP), typical(node.size // (order * sides))
    slots = min(size // (order * columns), room // (order * (columns + stages * order)), matrices)
    slots = power_of_two_below(slots)
    size = min(size, power_of_two_above(max(slots * order * columns, slots * order**2 // 16)))
    padding = int(order * ((slots * columns | 1) + stages * slots * (order | 1)) <= room)
    return Substitution(part, order, sides, columns, slots, stages, padding, size)
