"""Attention without matrix units. An item keeps a block of scores in registers, as `contract` does.

The weights pass through local memory, to become the left operand of the product with the values.
"""

from dataclasses import dataclass

from gingham.base.target import Target, ceil_div, power_of_two_above
from gingham.graph.fragment import Part
from gingham.graph.index import ZERO, Index
from gingham.graph.nodes import BAND_STEP, Contract, Node
from gingham.graph.sizes import gcd, typical
from gingham.kernels.attention.tiles import Rows, Tiling, pooled_bytes
from gingham.kernels.builder import Value
from gingham.kernels.contract import Block, Operand, TileLoader, run_of
from gingham.kernels.elements import Elements
from gingham.kernels.variant import Variant, Workaround
from gingham.passes.tiles import PADDING

SIDE = 4
"""Of an item's block of scores."""
SHAPES = [(BAND_STEP, 64, 32), (BAND_STEP, 64, 16), (BAND_STEP, 32, 16), (32, 32, 16), (16, 16, 8)]
"""Rows, terms, and how deep a step of each product goes. The first that fits is best."""
MOST_VECTORS = 2
"""Of results, in each of an item's rows."""


@dataclass(frozen=True)
class OnLanes(Tiling):
    depth: int
    width: int
    """Lanes of the products' vectors."""
    unrolled_terms: int

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        k, op, vectors = elements.k, self.node.op, SIDE // self.width
        down, across = divmod(item, self.terms // SIDE)
        rows = Rows(self, elements, group, [down * SIDE + n for n in range(SIDE)])
        spread = range(0, self.columns // SIDE, self.terms // SIDE)
        columns = [(across + first) * vectors + n for first in spread for n in range(vectors)]
        if isinstance(op, Contract):
            block = Block(elements, self.part, SIDE, len(columns), self.width)
        count, first, stop = rows.steps()
        with k.loop("step", count, first, stop) as step:
            scores = {x: self._scores(rows, x, step, item) for x in self.part.scores}
            weights = []
            for number in range(SIDE):
                for start in range(0, SIDE, self.lanes):
                    vector = (step * self.terms + across * SIDE + start) // self.lanes
                    own = {
                        x: k.pack(y[number][start : start + self.lanes]) for x, y in scores.items()
                    }
                    weight = rows.weigh(number, vector, own)
                    weights += [weight.lane(n) for n in range(self.lanes)]
            if isinstance(op, Contract):
                self._add_values(rows, block, weights, columns, step, item)
        if isinstance(op, Contract):
            leftmost = rows.tile_column * (self.columns // self.width)
            block.write(
                rows.split,
                rows.batch,
                [rows.top + x for x in rows.own],
                [leftmost + x for x in columns],
            )
        else:
            rows.pool([across] * SIDE, item)

    def _loader(
        self, rows: Rows, operand: Operand, lines: int, origin: Index, item: Index
    ) -> TileLoader:
        return TileLoader(
            rows.elements, operand, (lines, self.depth), self.width, rows.batch, origin, item, 1
        )

    def _scores(self, rows: Rows, node: Node, step: Index, item: Index) -> list[list[Value]]:
        k, op, vectors = rows.k, self.part.scores[node], SIDE // self.width
        k.release_locals()
        sides = zip(node.operands, (self.rows, self.terms), (rows.tile_row, step), strict=True)
        loaders = [
            self._loader(rows, Operand(x, op), lines, origin, item) for x, lines, origin in sides
        ]
        block = Block(rows.elements, self.part, SIDE, vectors, self.width, node)
        with k.loop("stretch", ceil_div(op.length, self.depth)) as stretch:
            _refill(loaders, stretch)
            with k.unrolled("term", self.depth, self.unrolled_terms) as term:
                left, right = (
                    [x.read(ZERO, term, own * vectors + n, self.width) for n in range(vectors)]
                    for x, own in zip(loaders, divmod(item, self.terms // SIDE), strict=True)
                )
                block.add_products(_scalars(left), right)
        return list(map(_scalars, block.totals))

    def _add_values(
        self,
        rows: Rows,
        block: Block,
        weights: list[Value],
        columns: list[Index],
        step: Index,
        item: Index,
    ) -> None:
        k, op, pitch = rows.k, self.node.op, self.rows + PADDING
        assert isinstance(op, Contract)
        down, across = divmod(item, self.terms // SIDE)
        own = [
            run_of(down * (SIDE // self.width) + n, self.width) for n in range(SIDE // self.width)
        ]
        k.release_locals()
        values = self._loader(
            rows, Operand(self.node.operands[1], op), self.columns, rows.tile_column, item
        )
        table = k.local(self.node.dtype, self.terms * pitch)
        k.keyword("barrier")
        for nth in range(SIDE):
            for number, place in enumerate(own):
                vector = k.pack(weights[nth::SIDE][number * self.width :][: self.width])
                k.store(table, (across * SIDE + nth) * pitch + place, vector)
        with k.loop("stretch", self.terms // self.depth) as stretch:
            _refill([values], step * (self.terms // self.depth) + stretch)
            with k.unrolled("term", self.depth, self.unrolled_terms) as term:
                left = [k.load(table, (stretch * self.depth + term) * pitch + x) for x in own]
                block.add_products(
                    _scalars(left), [values.read(ZERO, term, x, self.width) for x in columns]
                )

    @property
    def local_bytes(self) -> int:
        """The products share two buffers."""
        first = self.depth * (max(self.rows, self.columns) + PADDING)
        second = self.depth * (self.terms + PADDING)
        second = max(second, self.terms * (self.rows + PADDING) * bool(self.part.contraction))
        itemsize = max(x.dtype.itemsize for x in (self.node, *self.part.scores))
        return (first + second) * itemsize + pooled_bytes(self.part, self.rows, self.terms // SIDE)


def _refill(loaders: list[TileLoader], stretch: Index) -> None:
    for loader in loaders:
        loader.fetch(stretch)
    loaders[0].k.keyword("barrier")
    for loader in loaders:
        loader.publish(ZERO)
    loaders[0].k.keyword("barrier")


def _scalars(vectors: list[Value]) -> list[Value]:
    return [vector.lane(n) for vector in vectors for n in range(vector.lanes)]


def schedule_on_lanes(part: Part, target: Target, variant: Variant) -> OnLanes | None:
    products = [*part.scores, *filter(None, [part.contraction])]
    if len({x.dtype for x in products}) > 1:
        return None
    width = min(variant.lanes(target, products[0].dtype.itemsize), SIDE)
    lanes, options = gcd(width, part.axes.term.extent), []
    for rows, terms, depth in SHAPES:
        columns = min(
            max(power_of_two_above(typical(part.axes.column.extent)), terms), MOST_VECTORS * terms
        )
        loops = depth, width, target.unit.unrolled_terms
        options.append(OnLanes(part, rows, columns, terms, lanes, rows * terms // SIDE**2, *loops))
    options = [x for x in options if x.fits(target)]
    return options[-(Workaround.OTHER_SCHEDULE in variant)] if options else None
