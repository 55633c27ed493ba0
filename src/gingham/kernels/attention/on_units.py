"""Attention on matrix units. A subgroup takes a matrix's height of rows, with their queries in registers.

Which item holds which element of a matrix is the driver's secret. So scores pass through local memory, from
which each item takes a run of one row's. It puts their weights back where that run began, as narrow factors
for the product with the values. The next tile's keys and values are fetched meanwhile.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gingham.base.dtypes import U32, bits
from gingham.base.target import Target
from gingham.graph.fragment import Part
from gingham.graph.index import ZERO, Index, unflatten
from gingham.graph.nodes import BAND_STEP, Contract, Node
from gingham.graph.sizes import gcd
from gingham.kernels import ir
from gingham.kernels.attention.tiles import Rows, pooled_bytes
from gingham.kernels.attention.units import WIDEST, UnitTiling, columns_for, unit_for
from gingham.kernels.builder import Value, lane
from gingham.kernels.cooperative import MatrixLoader
from gingham.kernels.elements import Elements
from gingham.kernels.formats import encode
from gingham.kernels.packed import joined
from gingham.kernels.variant import Variant, Workaround
from gingham.passes.matrix_tiles import PADDING

TERMS = 32
RUN = 8
"""Weights that are stored at once."""


class _TileStarts(NamedTuple):
    """Where each tile starts in local memory, in words. The lists have one for each product."""

    queries: list[int]
    keys: list[int]
    values: int
    scores: list[int]
    size: int


@dataclass(frozen=True)
class OnUnits(UnitTiling):
    keeps_queries: bool
    """They stay in local memory, since units that are only emulated read them there."""

    @property
    def _share(self) -> int:
        """An item's terms in each tile."""
        return self.terms * self.unit.rows // self.unit.items

    @property
    def _pitch(self) -> int:
        return self.terms + PADDING // 4

    @property
    def _layout(self) -> _TileStarts:
        """Queries and results are there only before and after the loop, so they may overlap the rest."""
        depths, end = list(map(self._depth, self.part.scores)), 0

        def place(sizes: Iterable[int]) -> list[int]:
            nonlocal end
            *starts, end = itertools.accumulate(sizes, initial=end)
            return starts

        words = self._words
        multiplies, queries = bool(self.part.contraction), [words(self.rows, x) for x in depths]
        keys = place(words(self.terms, x) for x in depths)
        (values,) = place([words(self.columns, self.terms) * multiplies])
        scores = place(self.rows * self._pitch for _ in depths)
        starts = place(queries) if self.keeps_queries else [0] * len(depths)
        return _TileStarts(starts, keys, values, scores, max(end, *queries, self._result_words))

    @property
    def local_bytes(self) -> int:
        mates = self.terms // self._share
        return 4 * self._layout.size + pooled_bytes(self.part, self.rows, mates)

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        k, unit, op, layout = elements.k, self.unit, self.node.op, self._layout
        shared = k.local(U32, layout.size)
        subgroup, mate, own = unflatten(
            item, (self.rows // unit.rows, unit.items // unit.rows, unit.rows)
        )
        top = subgroup * unit.rows
        rows = Rows(self, elements, group, [top + own])
        leftmost = rows.tile_column * self.columns
        scores = [top * self._pitch + x for x in layout.scores]

        def loader(node: Node, role: ir.Role, lines: int, depth: int) -> MatrixLoader:
            operand = self._operand(node, role)
            return MatrixLoader(elements, operand, unit, role, (lines, depth), shared, item)

        queries, keys, values = [], [], None
        for node, start in zip(self.part.scores, layout.queries, strict=True):
            depth = self._depth(node)
            staged = loader(node, ir.Role.LEFT, self.rows, depth)
            queries.append(self._queries(staged, node, rows, top, ZERO + start))
            keys.append(loader(node, ir.Role.RIGHT, self.terms, depth))
        if isinstance(op, Contract):
            values = loader(self.node, ir.Role.RIGHT, self.columns, self.terms)
            totals = [k.cleared(unit) for _ in range(0, self.columns, unit.columns)]
        count, first, stop = rows.steps()

        def fetch(step: Index) -> None:
            start = k.at_most("ahead", step, count - 1) * self.terms
            for each in keys:
                each.fetch(rows.batch, start, ZERO)
            if values:
                values.fetch(rows.batch, leftmost, start)

        fetch(first)
        with k.loop("step", count, first, stop) as step:
            for each, start in zip(keys, layout.keys, strict=True):
                each.publish(ZERO + start)
            if values:
                values.publish(ZERO + layout.values)
            k.keyword("barrier")
            fetch(step + 1)
            for product in zip(queries, keys, layout.keys, scores, strict=True):
                self._multiply(*product)
            k.keyword("barrier")
            run = mate * self._share
            places = [x + own * self._pitch + run for x in scores]
            self._weigh(rows, shared, places, step * self.terms + run)
            if values:
                k.keyword("barrier")
                self._add_values(totals, values, layout.values, scores[0])
                k.keyword("barrier")
        if isinstance(op, Contract):
            self._write(rows, shared, totals, top, item)
        else:
            rows.pool([mate], item)

    def _multiply(
        self, queries: list[ir.Matrix], keys: MatrixLoader, source: int, into: Index
    ) -> None:
        k, count = keys.elements.k, self.terms // self.unit.columns
        with k.loop("matrix", count, unroll=count) as nth:
            total, term = k.cleared(self.unit), nth * self.unit.columns
            for number, left in enumerate(queries):
                right = keys.read(ZERO + source, term, ZERO + number * self.unit.depth)
                k.emit(ir.MultiplyMatrices(total, left, right))
            k.emit(ir.StoreMatrix(keys.shared, k.named(into + term), self._pitch, total))

    def _weigh(self, rows: Rows, shared: ir.Buffer, places: list[Index], first: Index) -> None:
        k, dtype, lanes = rows.k, self.node.operands[0].dtype, self.lanes
        # All loads come first, since a compiler cannot move one past a store.
        scores = {}
        for node, place in zip(self.part.scores, places, strict=True):
            vectors = (k.load(shared, place + x + lane(4).index) for x in range(0, self._share, 4))
            scores[node] = [x.lane(n).bitcast(node.dtype) for x in vectors for n in range(4)]
        codes: list[Value] = []
        for start in range(0, self._share, lanes):
            own = {node: k.pack(x[start : start + lanes]) for node, x in scores.items()}
            weights = rows.weigh(0, (first + start) // lanes, own)
            if self.part.contraction:
                words = encode(weights, dtype).bitcast(U32) & (1 << bits(dtype)) - 1
                codes += [words.lane(n) for n in range(lanes)]
        for start in range(0, len(codes), RUN):
            run = joined(codes[start : start + RUN], 1, dtype)
            k.store(shared, places[0] + start // 2 + lane(run.lanes).index, run)

    def _add_values(
        self, totals: list[ir.Matrix], values: MatrixLoader, source: int, weights: Index
    ) -> None:
        k, unit = values.elements.k, self.unit
        with k.loop("term", self.terms // unit.depth, unroll=self.terms // unit.depth) as nth:
            mate, within = divmod(nth * unit.depth, self._share)
            start = k.named(weights + mate * self._share + within // 2)
            left = k.matrix(unit, ir.Role.LEFT)
            k.emit(ir.LoadMatrix(left, values.shared, start, self._pitch, True))
            for number, total in enumerate(totals):
                right = values.read(ZERO + source, ZERO + number * unit.columns, nth * unit.depth)
                k.emit(ir.MultiplyMatrices(total, left, right))


def schedule_on_units(part: Part, target: Target, variant: Variant) -> OnUnits | None:
    unit = unit_for(part, target, variant)
    if not (unit and 0 < unit.items // unit.rows <= BAND_STEP // unit.depth):
        return None
    terms = max(TERMS, unit.depth * unit.items // unit.rows)
    lanes = gcd(4, part.axes.term.extent)
    heights = (BAND_STEP, 32, 16)[Workaround.OTHER_SCHEDULE in variant :]
    for rows, widest in itertools.product(heights, (WIDEST, 64, 32)):
        columns = columns_for(part, unit, widest)
        size = rows // unit.rows * unit.items
        plan = OnUnits(part, rows, columns, terms, lanes, size, unit, not target.dialect.subgroup)
        if plan.fits(target):
            return plan
    return None
