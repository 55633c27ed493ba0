"""What the two templates for matrix units share. A subgroup takes a matrix's height of rows."""

from dataclasses import dataclass

from gingham.base.target import MatrixUnit, Target, ceil_div
from gingham.graph.fragment import Part
from gingham.graph.index import ZERO, Index
from gingham.graph.nodes import Contract, Node, Scores
from gingham.graph.sizes import is_symbolic, typical
from gingham.kernels import ir
from gingham.kernels.attention.tiles import Rows, Tiling
from gingham.kernels.contract import Operand
from gingham.kernels.cooperative import RULED_OUT_BY, Cooperative, MatrixLoader
from gingham.kernels.variant import Variant
from gingham.passes.matrix_tiles import DEEPEST_SCORES, MatrixTile, factor_bytes

WIDEST = 128


@dataclass(frozen=True)
class UnitTiling(Tiling):
    unit: MatrixUnit

    @property
    def _results(self) -> MatrixTile:
        return MatrixTile(self.rows, self.columns, self.terms, self.unit.rows, self.columns)

    @property
    def _result_words(self) -> int:
        return self._results.result_bytes(self.unit) // 4 * bool(self.part.contraction)

    def _words(self, lines: int, depth: int) -> int:
        return factor_bytes(lines, depth, self.unit) // 4

    def _depth(self, scores: Node) -> int:
        """In whole matrices."""
        return ceil_div(self.part.scores[scores].length, self.unit.depth) * self.unit.depth

    def _operand(self, node: Node, role: ir.Role) -> Operand:
        op = self.part.scores.get(node, self.node.op)
        assert isinstance(op, Contract | Scores)
        return Operand(node.operands[role], op)

    def _queries(
        self, staged: MatrixLoader, node: Node, rows: Rows, top: Index, start: Index
    ) -> list[ir.Matrix]:
        """A subgroup's, from its `top` row. They pass through local memory at `start`."""
        staged.fetch(rows.batch, rows.top, ZERO)
        staged.publish(start)
        rows.k.keyword("barrier")
        terms = range(0, self._depth(node), self.unit.depth)
        queries = [staged.read(start, top, ZERO + n) for n in terms]
        rows.k.keyword("barrier")
        return queries

    def _write(
        self, rows: Rows, shared: ir.Buffer, totals: list[ir.Matrix], top: Index, item: Index
    ) -> None:
        op = self.node.op
        assert isinstance(op, Contract)
        corner = rows.split, rows.batch, rows.top + top, rows.tile_column * self.columns
        epilogue = Cooperative(self.part, op, self.unit, self._results, 1)
        epilogue.write(rows.elements, shared, [totals], ZERO, corner, item)


def unit_for(part: Part, target: Target, variant: Variant) -> MatrixUnit | None:
    if part.narrow_factors is None or RULED_OUT_BY & variant.workarounds:
        return None
    if any(is_symbolic(x.length) or x.length > DEEPEST_SCORES for x in part.scores.values()):
        return None
    return target.dialect.unit_for(part.narrow_factors.name)


def columns_for(part: Part, unit: MatrixUnit, widest: int) -> int:
    """A tile's, in whole matrices, such that the fewest tiles share the columns evenly."""
    wanted = ceil_div(typical(part.axes.column.extent), unit.columns)
    return ceil_div(wanted, ceil_div(wanted * unit.columns, widest)) * unit.columns
