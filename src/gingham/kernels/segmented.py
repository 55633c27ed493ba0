"""The template for a scatter whose runs stay within chunks: a segmented reduction.

An item takes a chunk of updates, for one vector of columns. It keeps the current row's total in a register,
and stores it when the row changes. Updates are often gathered through several arrays of indices, so it
starts the loads of a few before it needs the first.
"""

import functools
import operator
from dataclasses import dataclass

from gingham.base.dtypes import widened
from gingham.base.target import Target, ceil_div
from gingham.graph.fragment import Part
from gingham.graph.index import Index
from gingham.graph.nodes import Scatter
from gingham.kernels.builder import Value, lane
from gingham.kernels.coalescing import best_lanes
from gingham.kernels.elements import Elements
from gingham.kernels.formats import decode
from gingham.kernels.variant import Variant

GROUP, AHEAD = 128, 4


@dataclass(frozen=True)
class Segmented:
    part: Part
    op: Scatter
    chunk: int
    lanes: int
    group_size: int
    ahead: int

    @property
    def _items(self) -> int:
        count = self.part.axes.row.extent // self.op.width
        return ceil_div(count, self.chunk) * self.op.width // self.lanes

    @property
    def groups(self) -> int:
        return ceil_div(self._items, self.group_size)

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        with elements.k.below("work", group * self.group_size + item, self._items) as work:
            chunk, vector = divmod(work, self.op.width // self.lanes)
            self._emit_chunk(elements, chunk, vector * self.lanes + lane(self.lanes).index)

    def _emit_chunk(self, elements: Elements, chunk: Index, column: Index) -> None:
        k, (output,), width = elements.k, self.part.outputs, self.op.width
        node, (_, rows, updates) = output.node, output.node.operands
        zero = k.literal(0, widened(node.dtype))
        current, total = k.variable(k.literal(-1, rows.dtype)), k.variable(zero, self.lanes)

        def address(row: Value) -> Index:
            return k.define("row", row, node.size // width) * width + column

        def finish_run() -> None:
            with k.when(current >= 0):
                elements.store(output, address(current), total)

        with k.loop("step", self.chunk // self.ahead) as step:
            places, numbers = [], []
            for nth in range(self.ahead):
                update = chunk * self.chunk + step * self.ahead + nth
                places.append(k.at_most("update", update, rows.size - 1))
                row = elements.at(rows, places[-1])
                is_kept = (row < node.size // width) & (k.position(update) < rows.size)
                numbers.append(is_kept.choose(row, -1))
            with k.when(functools.reduce(operator.or_, (row >= 0 for row in numbers))):
                news = [elements.at(updates, place * width + column) for place in places]
                olds = [k.variable(zero, self.lanes) for _ in numbers]
                for old, row, before in zip(olds, numbers, [current, *numbers], strict=False):
                    with k.when((row >= 0) & row.ne(before)):
                        old.set(decode(k.load(elements.buffers[node], address(row)), node.dtype))
                for old, new, row in zip(olds, news, numbers, strict=True):
                    with k.when(row >= 0):
                        with k.when(row.ne(current)):
                            finish_run()
                            current.set(row)
                            total.set(old)
                        total.set(elements.combine(self.op.combiner, total, new)[0])
        finish_run()


def schedule_scatter(part: Part, target: Target, variant: Variant) -> Segmented:
    op = part.members[0].node.op
    assert isinstance(op, Scatter) and op.chunk
    lanes = variant.lanes(target, max(node.dtype.itemsize for node in part.nodes))
    lanes = best_lanes(part, part.axes.row, lanes, target)
    ahead = AHEAD if target.gpu else 1
    return Segmented(part, op, op.chunk, lanes, variant.team(target, GROUP), ahead)
