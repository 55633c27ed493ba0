"""Attention on matrix units that say which item holds which element, as in FlashAttention (Dao et al., 2022).

Scores then never leave the registers. An item works out the weights of those that it holds, and these become
the factors for the product with the values. Only keys and values pass through local memory, where one step's
are written while the last one's are read. In two of the gradient's sums they are the same array, and share a
tile.
"""

from dataclasses import dataclass
from functools import cached_property

from gingham.base.dtypes import U32
from gingham.base.target import MatrixUnit, Target, ceil_div
from gingham.graph.access import footprint
from gingham.graph.fragment import Part
from gingham.graph.index import ZERO, Index, Var
from gingham.graph.nodes import BAND_STEP, Contract, Node
from gingham.graph.sizes import typical
from gingham.kernels import ir
from gingham.kernels.attention.on_units import WIDEST, depth_of, unit_for
from gingham.kernels.attention.tiles import Rows, Tiling, pooled_bytes
from gingham.kernels.builder import Builder, Value
from gingham.kernels.contract import Operand
from gingham.kernels.cooperative import Cooperative, MatrixLoader
from gingham.kernels.elements import Elements
from gingham.kernels.variant import Variant, Workaround
from gingham.passes.matrix_tiles import MatrixTile, factor_bytes

Queries = dict[Node, list[list[ir.Matrix]]]
"""For each product, those of each strip of rows."""


@dataclass(frozen=True)
class InRegisters(Tiling):
    unit: MatrixUnit
    share: int
    """A subgroup's rows."""

    @property
    def _results(self) -> MatrixTile:
        return MatrixTile(self.rows, self.columns, self.terms, self.share, self.columns)

    def _operand(self, node: Node, role: ir.Role) -> Operand:
        op = self.part.scores.get(node, node.op)
        assert not isinstance(op, Contract) or node is self.node
        return Operand(node.operands[role], op)  # type: ignore[arg-type]

    @cached_property
    def _shapes(self) -> dict[Node, tuple[int, int]]:
        """The lines and terms of each product's right operand, unless it is read in the values' tile."""
        shapes = {x: (self.terms, depth_of(op, self.unit)) for x, op in self.part.scores.items()}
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

    def _words(self, lines: int, depth: int) -> int:
        return factor_bytes(lines, depth, self.unit) // 4

    @property
    def _stage(self) -> int:
        return sum(self._words(*x) for x in self._shapes.values())

    @property
    def _size(self) -> int:
        """Queries and results are there only before and after the loop."""
        queries = (
            self._words(self.rows, depth_of(x, self.unit)) for x in self.part.scores.values()
        )
        results = self._results.result_bytes(self.unit) // 4 * bool(self.part.contraction)
        return max(2 * self._stage, results, *queries)

    @property
    def local_bytes(self) -> int:
        return 4 * self._size + pooled_bytes(self.part, self.rows, self.unit.columns)

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        k, unit, op = elements.k, self.unit, self.node.op
        shared, top = k.local(U32, self._size), item // unit.items * self.share
        strips, places = range(0, self.share, unit.rows), k.places_in(unit)
        rows = Rows(self, elements, group, [top + n + row for n in strips for row, _ in places])
        leftmost = rows.tile_column * self.columns

        def loader(node: Node, role: ir.Role, shape: tuple[int, int]) -> MatrixLoader:
            operand = self._operand(node, role)
            return MatrixLoader(elements, operand, unit, role, shape, shared, item)

        queries: Queries = {}
        for node, scores in self.part.scores.items():
            staged = loader(node, ir.Role.LEFT, (self.rows, depth := depth_of(scores, unit)))
            staged.fetch(rows.batch, rows.top, ZERO)
            staged.publish(ZERO)
            k.keyword("barrier")
            terms = range(0, depth, unit.depth)
            queries[node] = [[staged.read(ZERO, top + n, ZERO + x) for x in terms] for n in strips]
            k.keyword("barrier")
        tiles, end = {}, 0
        for node, shape in self._shapes.items():
            tiles[node], end = (loader(node, ir.Role.RIGHT, shape), end), end + self._words(*shape)
        columns = range(0, self.columns, unit.columns) if isinstance(op, Contract) else ()
        totals = [[k.cleared(unit) for _ in columns] for _ in strips]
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
                        rows.weigh(n, term + places[n % len(places)][1], own)
                        for n, own in enumerate(held)
                    ]
                    if isinstance(op, Contract):
                        self._add_values(totals, weights, *staged_tiles[self.node], within)
            publish(step + 1)
        if isinstance(op, Contract):
            epilogue = Cooperative(self.part, op, unit, self._results, 1)
            with k.loop("strip", len(strips)) as strip:
                corner = rows.split, rows.batch, rows.top + top + strip * unit.rows, leftmost
                epilogue.write(elements, shared, totals, strip, corner, item)
        else:
            rows.pool([column for _ in strips for _, column in places], item)

    def _scores(
        self,
        k: Builder,
        queries: Queries,
        tiles: dict[Node, tuple[MatrixLoader, Index]],
        line: Index,
    ) -> list[dict[Node, Value]]:
        """Of one matrix of keys, for each element that this item holds."""
        found = []
        for node, strips in queries.items():
            totals, (keys, start) = (
                [k.cleared(self.unit) for _ in strips],
                tiles.get(node) or tiles[self.node],
            )
            for number, lefts in enumerate(zip(*strips, strict=True)):
                right = keys.read(start, line, ZERO + number * self.unit.depth, node not in tiles)
                for total, left in zip(totals, lefts, strict=True):
                    k.emit(ir.MultiplyMatrices(total, left, right))
            found.append([x for total in totals for x in k.elements_of(total)])
        return [dict(zip(queries, x, strict=True)) for x in zip(*found, strict=True)]

    def _add_values(
        self,
        totals: list[list[ir.Matrix]],
        weights: list[Value],
        values: MatrixLoader,
        start: Index,
        term: Index,
    ) -> None:
        k, each = values.elements.k, self.unit.held
        lefts = [k.factors(self.unit, weights[n : n + each]) for n in range(0, len(weights), each)]
        for number, same_column in enumerate(zip(*totals, strict=True)):
            right = values.read(start, ZERO + number * self.unit.columns, term)
            for total, left in zip(same_column, lefts, strict=True):
                k.emit(ir.MultiplyMatrices(total, left, right))


def schedule_in_registers(part: Part, target: Target, variant: Variant) -> InRegisters | None:
    unit = unit_for(part, target, variant)
    if not (unit and target.dialect.opens_matrices and unit.columns == unit.depth):
        return None
    if Workaround.OTHER_SCHEDULE in variant:
        return None
    wanted = ceil_div(typical(part.axes.column.extent), unit.columns)
    columns = ceil_div(wanted, ceil_div(wanted * unit.columns, WIDEST)) * unit.columns
    share = unit.rows
    size = BAND_STEP // share * unit.items
    for terms in (64, 32, 16):
        plan = InRegisters(part, BAND_STEP, columns, terms, 1, size, unit, share)
        if (
            size <= target.group_size
            and plan.local_bytes <= target.local_bytes
            and plan.suits_the_chunks
        ):
            return plan
    return None
