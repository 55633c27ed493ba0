"""What a group does with a tile of scores, however they were multiplied.

It keeps a few rows, and walks along the keys a tile at a time. Each tile's scores become weights
and are added to the rows' totals at once, so that none reaches memory.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gingham.base.dtypes import widened
from gingham.base.target import Target, ceil_div
from gingham.graph.access import footprint, weights_of
from gingham.graph.fragment import Part
from gingham.graph.index import ZERO, Index, unflatten
from gingham.graph.nodes import Attention, Node, Reduce, Scores
from gingham.kernels.builder import Value, lane
from gingham.kernels.contract import finish
from gingham.kernels.elements import Elements, identities
from gingham.kernels.formats import decode, encode, storage


@dataclass(frozen=True)
class Tiling:
    """A group computes rows x columns results, from so many `terms` at a time."""

    part: Part
    rows: int
    columns: int
    terms: int
    lanes: int
    """Of weights, along the terms."""
    group_size: int

    @property
    def node(self) -> Node:
        return self.part.members[0].node

    @property
    def shape(self) -> Scores:
        return next(iter(self.part.scores.values()))

    @property
    def band(self) -> tuple[Node, Node] | None:
        """Its first term and its end, both of which lie between tiles."""
        assert isinstance(self.node.op, Attention)
        if not self.node.op.banded:
            return None
        from_first, before_stop = self.node.operands[0].operands[0].operands
        return from_first.operands[0], before_stop.operands[1]

    @property
    def weights(self) -> list[Node]:
        """As they are within the band."""
        return [self.node.operands[0].operands[1]] if self.band else weights_of(self.node)

    @property
    def grid(self) -> tuple[int, ...]:
        axes, rows = self.part.axes, ceil_div(self.shape.rows, self.rows)
        return axes.split.extent, self.shape.batch, rows, ceil_div(axes.column.extent, self.columns)

    @property
    def groups(self) -> int:
        return math.prod(self.grid)

    @property
    def local_bytes(self) -> int:
        raise NotImplementedError

    def fits(self, target: Target) -> bool:
        return (
            self.group_size <= target.group_size
            and self.local_bytes <= target.local_bytes
            and (self.part.axes.split.extent == 1 or self.part.chunk % self.terms == 0)
        )

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        raise NotImplementedError


class Rows:
    """One item's share of its group's rows."""

    def __init__(
        self, tiling: Tiling, elements: Elements, group: Index, own: Sequence[Index]
    ) -> None:
        self.tiling, self.elements, self.k, self.own = tiling, elements, elements.k, own
        self.split, self.batch, self.tile_row, self.tile_column = unflatten(group, tiling.grid)
        self.top, self.length = self.tile_row * tiling.rows, tiling.shape.columns
        self._starts = [
            self._start(self.k.at_most("row", self.top + x, tiling.shape.rows - 1)) for x in own
        ]
        self._totals = []
        if isinstance(tiling.node.op, Reduce):
            initial = identities(elements, tiling.node)
            self._totals = [[self.k.variable(x, tiling.lanes) for x in initial] for _ in own]
        self._load_what_rows_keep()

    def _start(self, row: Index) -> Index:
        return (self.batch * self.tiling.shape.rows + row) * self.length

    def _load_what_rows_keep(self) -> None:
        """Before the loop, since a compiler may not move a load past a barrier."""
        term = self.tiling.part.axes.term
        for start in self._starts:
            found = footprint((x, x.aligned(start + term.index)) for x in self.tiling.weights)
            for node, address, direct in found.accesses:
                if direct and term not in address.variables:
                    self.elements.at(node, address)

    def steps(self) -> tuple[int, Index, Index]:
        """How many tiles of terms there are, the first of this group's, and the end of those."""
        k, tiling = self.k, self.tiling
        count, each = ceil_div(self.length, tiling.terms), ceil_div(tiling.part.chunk, tiling.terms)
        first, stop = self.split * each, k.at_most("stop", self.split * each + each, count)
        if not tiling.band:
            return count, first, stop
        low, high = (self.elements.at(x, x.aligned(self._start(self.top))) for x in tiling.band)
        low, high = (
            k.op("min", k.op("max", x, 0), self.length).astype(k.index_dtype) for x in (low, high)
        )
        shift = tiling.terms.bit_length() - 1
        low = k.op("max", low >> shift, k.position(first))
        high = k.op("min", (high + (tiling.terms - 1)) >> shift, k.position(stop))
        return count, k.define("first", low, count + 1), k.define("stop", high, count + 1)

    def weigh(self, number: int, vector: Index, scores: Mapping[Node, Value]) -> Value:
        """The weights of one of its rows, at a vector of terms. A reduction takes them in at once."""
        k, elements, node, lanes = self.k, self.elements, self.tiling.node, self.tiling.lanes
        is_real = k.holds([self.length // lanes - 1 - vector])
        term = k.at_most("vector", vector, self.length // lanes - 1) * lanes + lane(lanes).index
        position = self._starts[number] + term
        for product, value in scores.items():
            elements.provide_at(product, position, value)
        weights = [elements.at(x, x.aligned(position)) for x in self.tiling.weights]
        if isinstance(node.op, Reduce):
            combined = elements.combine(node.op.combiner, *self._totals[number], *weights)
            for total, value in zip(
                self._totals[number], [*map(k.variable, combined)], strict=True
            ):
                total.set(value if is_real is None else is_real.choose(value, total))
        return k.variable(weights[0] if is_real is None else is_real.choose(weights[0], 0), lanes)

    def pool(self, parts: Sequence[Index], item: Index) -> None:
        """Finishes a reduction. Each row has been summed in several `parts`, and these are this item's."""
        k, tiling, node = self.k, self.tiling, self.tiling.node
        op = node.op
        assert isinstance(op, Reduce)
        dtypes, mates = [x.dtype for x in weights_of(node)], parts[0].high + 1

        def folded(parts: Sequence[Sequence[Value]]) -> Sequence[Value]:
            return functools.reduce(lambda a, b: self.elements.combine(op.combiner, *a, *b), parts)

        k.keyword("barrier")
        k.release_locals()
        buffers = [k.local(widened(storage(x)), tiling.rows * mates) for x in dtypes]
        for row, mate, totals in zip(self.own, parts, self._totals, strict=True):
            values = folded([[x.lane(n) for x in totals] for n in range(tiling.lanes)])
            for buffer, value, dtype in zip(buffers, values, dtypes, strict=True):
                k.store(buffer, mate * tiling.rows + row, encode(value, dtype))
        k.keyword("barrier")
        with k.shared_out("own", tiling.rows, item) as own:
            with k.below("row", self.top + own, tiling.shape.rows) as row:
                stored = [
                    [
                        decode(k.load(x, own + n * tiling.rows), y)
                        for x, y in zip(buffers, dtypes, strict=True)
                    ]
                    for n in range(mates)
                ]
                point = self.split, ZERO, self.batch * tiling.shape.rows + row
                finish(self.elements, tiling.part, point, folded(stored)[op.which])


def pooled_bytes(part: Part, rows: int, mates: int) -> int:
    """The most local memory that a reduction needs at its end."""
    weights = [] if part.contraction else weights_of(part.members[0].node)
    return rows * mates * sum(max(x.dtype.itemsize, 4) for x in weights)
