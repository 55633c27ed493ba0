"""Attention on matrix units that say which item holds which element, as in FlashAttention (Dao et al., 2022).

Scores then never leave the registers. An item works out the weights of those that it holds, and these become
the factors for the product with the values. Only keys and values pass through local memory, where one step's
are written while the last one's are read. In two of the gradient's sums they are the same array, and share a
tile.
"""

from dataclasses import dataclass
from functools import cached_property

from gingham.base.dtypes import U32
from gingham.base.target import Target
from gingham.graph.access import footprint
from gingham.graph.fragment import Part
from gingham.graph.index import ZERO, Index, Var
from gingham.graph.nodes import BAND_STEP, Contract, Node
from gingham.kernels import ir
from gingham.kernels.attention.tiles import Rows, pooled_bytes
from gingham.kernels.attention.units import WIDEST, UnitTiling, columns_for, unit_for
from gingham.kernels.builder import Builder, Value
from gingham.kernels.cooperative import MatrixLoader
from gingham.kernels.elements import Elements
from gingham.kernels.variant import Variant, Workaround

Queries = dict[Node, list[ir.Matrix]]


@dataclass(frozen=True)
class InRegisters(UnitTiling):
    @cached_property
    def _shapes(self) -> dict[Node, tuple[int, int]]:
        """The lines and terms of each product's right operand, unless it is read in the values' tile."""
        shapes = {x: (self.terms, self._depth(x)) for x in self.part.scores}
        if self.part.contraction:
            shapes = {x: shape for x, shape in shapes.items() if not self._has_values_as_keys(x)}
            shapes[self.node] = self.columns, self.terms
        return shapes

    def _has_values_as_keys(self, scores: Node) -> bool:
        keys, values = (self._operand(x, ir.Role.RIGHT) for x in (scores, self.node))
        if not keys.op.length == values.extent == self.columns:
            return False
        extents = self.shape.batch, self.shape.columns, self.columns
        batch, term, column = (Var(f"axis{n}", x).index for n, x in enumerate(extents))
        ours = footprint([(keys.node, keys.position(batch, term, column))])
        theirs = footprint([(values.node, values.position(batch, column, term))])
        are_views = all(x.plain_address for x in (*ours.computed, *theirs.computed))
        return are_views and ours.accesses == theirs.accesses != []

    @property
    def _stage(self) -> int:
        return sum(self._words(*x) for x in self._shapes.values())

    @property
    def _size(self) -> int:
        """Queries and results are there only before and after the loop."""
        queries = (self._words(self.rows, self._depth(x)) for x in self.part.scores)
        return max(2 * self._stage, self._result_words, *queries)

    @property
    def local_bytes(self) -> int:
        return 4 * self._size + pooled_bytes(self.part, self.rows, self.unit.columns)

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        k, unit, op = elements.k, self.unit, self.node.op
        shared, top = k.local(U32, self._size), item // unit.items * unit.rows
        places = k.places_in(unit)
        rows = Rows(self, elements, group, [top + row for row, _ in places])
        leftmost = rows.tile_column * self.columns

        def loader(node: Node, role: ir.Role, shape: tuple[int, int]) -> MatrixLoader:
            operand = self._operand(node, role)
            return MatrixLoader(elements, operand, unit, role, shape, shared, item)

        queries: Queries = {}
        for node in self.part.scores:
            staged = loader(node, ir.Role.LEFT, (self.rows, self._depth(node)))
            queries[node] = self._queries(staged, node, rows, top, ZERO)
        tiles, end = {}, 0
        for node, shape in self._shapes.items():
            tiles[node], end = (loader(node, ir.Role.RIGHT, shape), end), end + self._words(*shape)
        columns = range(0, self.columns, unit.columns) if isinstance(op, Contract) else ()
        totals = [k.cleared(unit) for _ in columns]
        count, first, stop = rows.steps()

        def fetch(step: Index) -> None:
            start = k.at_most("ahead", step, count - 1) * self.terms
            for node, (tile, _) in tiles.items():
                tile.fetch(rows.batch, *((leftmost, start) if node is self.node else (start, ZERO)))

        def publish(step: Index) -> None:
            for tile, start in tiles.values():
                tile.publish(step % 2 * self._stage + start)
            k.keyword("barrier")

        fetch(first)
        publish(first)
        with k.loop("step", count, first, stop) as step:
            fetch(step + 1)
            staged_tiles = {x: (y, step % 2 * self._stage + n) for x, (y, n) in tiles.items()}
            with k.unrolled("matrix", self.terms // unit.columns, 4) as nth:
                term, within = step * self.terms + nth * unit.columns, nth * unit.columns
                with k.when(
                    k.holds([self.shape.rows - 1 - rows.top - top, rows.length - 1 - term])
                ):
                    held = self._scores(k, queries, staged_tiles, within)
                    weights = [
                        rows.weigh(n, term + places[n][1], own) for n, own in enumerate(held)
                    ]
                    if isinstance(op, Contract):
                        self._add_values(totals, weights, *staged_tiles[self.node], within)
            publish(step + 1)
        if isinstance(op, Contract):
            self._write(rows, shared, totals, top, item)
        else:
            rows.pool([column for _, column in places], item)

    def _scores(
        self,
        k: Builder,
        queries: Queries,
        tiles: dict[Node, tuple[MatrixLoader, Index]],
        line: Index,
    ) -> list[dict[Node, Value]]:
        """Of one matrix of keys, for each element that this item holds."""
        found = []
        for node, lefts in queries.items():
            total = k.cleared(self.unit)
            keys, start = tiles.get(node) or tiles[self.node]
            for number, left in enumerate(lefts):
                right = keys.read(start, line, ZERO + number * self.unit.depth, node not in tiles)
                k.emit(ir.MultiplyMatrices(total, left, right))
            found.append(k.elements_of(total))
        return [dict(zip(queries, x, strict=True)) for x in zip(*found, strict=True)]

    def _add_values(
        self,
        totals: list[ir.Matrix],
        weights: list[Value],
        values: MatrixLoader,
        start: Index,
        term: Index,
    ) -> None:
        k = values.elements.k
        left = k.factors(self.unit, weights)
        for number, total in enumerate(totals):
            right = values.read(start, ZERO + number * self.unit.columns, term)
            k.emit(ir.MultiplyMatrices(total, left, right))


def schedule_in_registers(part: Part, target: Target, variant: Variant) -> InRegisters | None:
    unit = unit_for(part, target, variant)
    if not (unit and target.dialect.opens_matrices and unit.columns == unit.depth):
        return None
    if Workaround.OTHER_SCHEDULE in variant:
        return None
    columns = columns_for(part, unit, WIDEST)
    size = BAND_STEP // unit.rows * unit.items
    for terms in (64, 32, 16):
        plan = InRegisters(part, BAND_STEP, columns, terms, 1, size, unit)
        if plan.fits(target):
            return plan
    return None
