"""The template for matrix products and convolutions.

Each item keeps a block of results in registers and, for every term, multiplies a few values of the
left operand by a few vectors of the right. The two schedules differ only in where those come from.
`Tiled` groups copy tiles of both operands to local memory, one step ahead of their use. `Direct`
items read the operands themselves, which suits a CPU's caches and needs no barrier.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gingham.base.dtypes import is_float, widened
from gingham.base.target import Target, ceil_div
from gingham.graph.access import distances, footprint
from gingham.graph.fragment import Part
from gingham.graph.index import ZERO, Index, Var, unflatten
from gingham.graph.nodes import Contract, Node, Scores
from gingham.graph.sizes import divisors, gcd, surely_at_most, typical
from gingham.kernels import scalars
from gingham.kernels.builder import Value, lane
from gingham.kernels.elements import Elements
from gingham.kernels.variant import Variant, Workaround
from gingham.passes.tiles import PADDING, Tile, panel_width, ranked_tiles

CPU_ROWS = 6
"""With two vectors of columns, this fills twelve of sixteen registers."""
CPU_TRIPS = 1 << 14
TERMS_IN_A_RUN = 16
"""What neighbouring items copy of one line. Their writes of more would meet in the same banks."""
MOST_UNROLLED = 48
"""Steps of a CPU's epilogue, over all rows. More would keep its compiler busy for seconds."""
LONG_EPILOGUE = 24
"""Nodes. Spelled out for each row, these or an optimiser's several results take too many registers."""


@dataclass(frozen=True)
class Operand:
    """One side of a contraction, as a matrix of `extent` lines for each batch."""

    node: Node
    op: Contract | Scores

    @property
    def extent(self) -> int:
        return self.node.size // (self.op.batch * self.op.length)

    def position(self, batch: Index, line: Index, term: Index) -> Index:
        return (batch * self.extent + line) * self.op.length + term

    def _addresses(self, line: Index, term: Index) -> tuple[list[Index], list[Index]]:
        found = footprint(
            [(self.node, self.position(Var("batch", self.op.batch).index, line, term))]
        )
        addresses = [access.address for access in found.accesses if access.node.size != 1]
        return addresses, found.conditions + found.starts

    def strides(self, along_terms: bool, width: int) -> set[int | None]:
        """The steps in memory within an aligned run of `width` terms or lines. None is irregular."""
        line, term = Var("line", self.extent).index, Var("term", self.op.length).index
        extent = self.op.length if along_terms else self.extent
        if extent % width:
            return {None}
        run = Var("run", extent // width).index * width + lane(width).index
        addresses, choices = (
            self._addresses(line, run) if along_terms else self._addresses(run, term)
        )
        if any(lane(width) in choice.variables for choice in choices):
            return {None}
        return {address.stride(lane(width)) for address in addresses}

    def runs_along_terms(self) -> bool:
        """Whether neighbouring terms are nearer in memory than neighbouring lines."""
        start = self.position(ZERO, ZERO, ZERO)
        along, across = (
            sum(distances(self.node, start, start + step)) or math.inf
            for step in (1, self.op.length)
        )
        return along <= across


class Block:
    """One item's results: rows of vectors."""

    def __init__(
        self,
        elements: Elements,
        part: Part,
        rows: int,
        vectors: int,
        lanes: int,
        node: Node | None = None,
    ) -> None:
        """They are those of the part's leading product, unless another `node` is given."""
        self.elements, self.part, self.lanes = elements, part, lanes
        self.node = node or part.members[0].node
        self.width = gcd(lanes, part.axes.column.extent)
        """The epilogue's vectors, which must not straddle the end of a row."""
        zero = elements.k.literal(0, self.node.dtype)
        self.totals = [
            [elements.k.variable(zero, lanes) for _ in range(vectors)] for _ in range(rows)
        ]

    def add_products(
        self, left: Sequence[Value], right: Sequence[Value], op: str = "multiply_add"
    ) -> None:
        dtype = self.node.dtype
        for a, row in zip(left, self.totals, strict=True):
            for b, total in zip(right, row, strict=True):
                if is_float(dtype):
                    total.set(a.k.op(op, a, b, total))
                else:
                    product = scalars.apply("multiply", [a, b], dtype, dtype, ())
                    total.set(scalars.apply("add", [total, product], dtype, dtype, ()))

    def write(
        self, split: Index, batch: Index, rows: Sequence[Index], vectors: Sequence[Index]
    ) -> None:
        """Runs the epilogue. `vectors` count columns in units of the block's lanes."""
        k, axes, width = self.elements.k, self.part.axes, self.width
        pieces = self.lanes // width
        for raw_row, totals in zip(rows, self.totals[: len(rows)], strict=True):
            with k.below("row", raw_row, axes.row.extent) as row:
                for vector, total in zip(vectors, totals, strict=True):
                    for piece in range(pieces):
                        if surely_at_most(
                            axes.column.extent, (vector * pieces + piece).low * width
                        ):
                            break
                        with k.below(
                            "column", vector * pieces + piece, axes.column.extent // width
                        ) as run:
                            lanes = range(piece * width, (piece + 1) * width)
                            value = total if pieces == 1 else k.pack([total.lane(n) for n in lanes])
                            column = run * width + lane(width).index
                            finish(self.elements, self.part, (split, batch, row, column), value)

    def write_in_a_loop(
        self, split: Index, batch: Index, row_of: Callable[[Index], Index], vectors: Sequence[Index]
    ) -> None:
        """Registers have no addresses, so each trip moves the rows up by one."""
        with self.elements.k.loop("row", len(self.totals)) as row:
            self.write(split, batch, [row_of(row)], vectors)
            for upper, lower in itertools.pairwise(self.totals):
                for total, following in zip(upper, lower, strict=True):
                    total.set(following)

    @property
    def epilogue_steps(self) -> int:
        return sum(map(len, self.totals)) * (self.lanes // self.width) * len(self.part.members)


def finish(elements: Elements, part: Part, point: Sequence[Index], total: Value) -> None:
    """Runs the epilogue at a split, a batch, a row and some columns."""
    elements.visit(part, dict(zip(part.axes, point, strict=False)))
    elements.provide(part.members[0].node, total)
    for output in part.outputs:
        elements.write(output)


@dataclass(frozen=True)
class _ContractSchedule:
    part: Part
    op: Contract
    lanes: int

    @property
    def operands(self) -> list[Operand]:
        return [Operand(node, self.op) for node in self.part.members[0].node.operands]


@dataclass(frozen=True)
class Tiled(_ContractSchedule):
    tile: Tile
    always_fetches: bool
    """The last step too, for nothing, so that no branch encloses the loads."""
    unrolled_terms: int

    @property
    def group_size(self) -> int:
        return self.tile.group_size

    @property
    def _grid(self) -> tuple[int, ...]:
        op, tile = self.op, self.tile
        return op.splits, op.batch, ceil_div(op.rows, tile.rows), ceil_div(op.columns, tile.columns)

    @property
    def groups(self) -> int:
        return math.prod(self._grid)

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        k, op, tile = elements.k, self.op, self.tile
        split, batch, tile_row, tile_column = unflatten(group, self._grid)
        own_slice, within = divmod(item, tile.group_size // tile.slices)
        down, across = self._arrangement(within)
        left, right = (
            TileLoader(elements, operand, (lines, tile.depth), self.lanes, batch, origin, item)
            for operand, origin, lines in zip(
                self.operands, (tile_row, tile_column), tile[:2], strict=True
            )
        )
        row_lanes, lanes = min(self.lanes, tile.item_rows), min(self.lanes, tile.item_columns)
        # An item's vectors are spread across the tile, so that neighbours read neighbouring ones.
        rows = [down + n for n in range(0, tile.rows // row_lanes, tile.rows // tile.item_rows)]
        columns = [
            across + n for n in range(0, tile.columns // lanes, tile.columns // tile.item_columns)
        ]
        block = Block(elements, self.part, tile.item_rows, len(columns), lanes)

        steps, all_steps = ceil_div(op.chunk, tile.depth), ceil_div(op.length, tile.depth)
        first = split * steps
        for loader in (left, right):
            loader.fetch(k.define("step", first, all_steps))
            loader.publish(ZERO)
        k.keyword("barrier")
        stop = (
            k.at_most("steps", all_steps - first, steps)
            if op.splits * steps != all_steps
            else ZERO + steps
        )
        with k.loop("step", steps, stop=stop) as step:
            if steps != 1:
                with k.when(None if self.always_fetches else k.holds([stop - 2 - step])):
                    ahead = (
                        k.at_most("ahead", first + step + 1, all_steps - 1)
                        if self.always_fetches
                        else k.define("ahead", first + step + 1, all_steps)
                    )
                    left.fetch(ahead)
                    right.fetch(ahead)
            with k.unrolled("term", tile.depth // tile.slices, self.unrolled_terms) as nth:
                term = nth * tile.slices + own_slice
                vectors = [left.read(step % 2, term, row, row_lanes) for row in rows]
                a = [vector.lane(n) for vector in vectors for n in range(row_lanes)]
                block.add_products(
                    a, [right.read(step % 2, term, column, lanes) for column in columns]
                )
            if steps != 1:
                left.publish(1 - step % 2)
                right.publish(1 - step % 2)
            if steps != 1 or tile.slices > 1:
                k.keyword("barrier")
        rows = [row * row_lanes + n for row in rows for n in range(row_lanes)]
        if tile.slices > 1:
            block, rows, columns = self._add_slices(block, own_slice, rows, columns, item)
        rows = [tile_row * tile.rows + row for row in rows]
        columns = [tile_column * (tile.columns // block.lanes) + column for column in columns]
        is_long = len(self.part.nodes) > LONG_EPILOGUE or len(self.part.outputs) > 2
        if k.rolled and is_long and tile.slices == 1:
            gap = tile.rows // tile.item_rows * row_lanes
            block.write_in_a_loop(
                split, batch, lambda n: rows[0] + n // row_lanes * gap + n % row_lanes, columns
            )
        else:
            block.write(split, batch, rows, columns)

    def _add_slices(
        self, block: Block, own_slice: Index, rows: list[Index], columns: list[Index], item: Index
    ) -> tuple[Block, list[Index], list[Index]]:
        """This item's share of the tile's totals, with its row and its vectors of columns."""
        k, tile, dtype = block.elements.k, self.tile, block.node.dtype
        area = tile.rows * tile.columns
        k.release_locals()
        shared = k.local(dtype, tile.slices * area)
        for row, totals in zip(rows, block.totals, strict=True):
            for column, total in zip(columns, totals, strict=True):
                place = row * tile.columns + run_of(column, block.lanes)
                k.store(shared, own_slice * area + place, total)
        k.keyword("barrier")
        share = area // tile.group_size
        lanes = min(block.lanes, share)
        whole = Block(block.elements, self.part, 1, share // lanes, lanes)
        row, first = divmod(item * (share // lanes), tile.columns // lanes)
        vectors = [first + n for n in range(share // lanes)]
        for vector, total in zip(vectors, whole.totals[0], strict=True):
            for number in range(tile.slices):
                partial = k.load(shared, row * tile.columns + run_of(vector, lanes) + number * area)
                total.set(scalars.apply("add", [total, partial], dtype, dtype, ()))
        return whole, [row], vectors

    def _arrangement(self, item: Index) -> tuple[Index, Index]:
        """Items run in patches 8 wide, so that those in lockstep share most of what they read."""
        down = self.tile.rows // self.tile.item_rows
        across = self.tile.columns // self.tile.item_columns
        width = min(across, 8)
        patch, row, column = unflatten(item, (across // width, down, width))
        return row, patch * width + column


class TileLoader:
    """One operand's tiles in local memory. With two `stages`, one is read while the other is filled."""

    def __init__(
        self,
        elements: Elements,
        operand: Operand,
        shape: tuple[int, int],
        lanes: int,
        batch: Index,
        origin: Index,
        item: Index,
        stages: int = 2,
    ) -> None:
        """A tile's `shape` is its lines and its terms."""
        k = self.k = elements.k
        self.elements, self.operand, self.batch = elements, operand, batch
        lines, self.depth = shape
        self.pitch = lines + PADDING
        self.buffer = k.local(
            dtype := widened(operand.node.dtype), stages * self.depth * self.pitch
        )
        self.along_terms = operand.runs_along_terms()
        for along_terms in (self.along_terms, not self.along_terms):
            if operand.strides(along_terms, lanes) <= {1}:
                self.along_terms = along_terms
                break
        else:
            lanes = 1
        self.term_lanes, self.line_lanes = (lanes, 1) if self.along_terms else (1, lanes)
        shape = (lines // self.line_lanes, self.depth // self.term_lanes)
        run = min(shape[1], TERMS_IN_A_RUN // self.term_lanes) if self.along_terms else 1
        self.shares = []
        for start in range(0, math.prod(shape), item.high + 1):
            # With fewer vectors than items, the spare items repeat the work and store nothing.
            number = (item + start) % math.prod(shape)
            stretch, line, within = unflatten(number, (shape[1] // run, shape[0], run))
            term = stretch * run + within
            source = k.at_most(
                "line", origin * shape[0] + line, operand.extent // self.line_lanes - 1
            )
            held = k.variable(k.literal(0, dtype), lanes)
            self.shares.append((line, term, source, held, math.prod(shape) - 1 - item - start))

    def fetch(self, step: Index) -> None:
        k, lanes = self.k, self.term_lanes
        for _, term, line, held, _ in self.shares:
            if self.operand.op.length % self.depth:
                held.set(k.literal(0, held.dtype))
            with k.below(
                "term", step * (self.depth // lanes) + term, self.operand.op.length // lanes
            ) as inside:
                position = self.operand.position(
                    self.batch, run_of(line, self.line_lanes), run_of(inside, lanes)
                )
                held.set(self.elements.at(self.operand.node, position))

    def publish(self, half: Index) -> None:
        for line, term, _, held, spare in self.shares:
            with self.k.when(self.k.holds([spare])):
                row = half * self.depth + run_of(term, self.term_lanes)
                self.k.store(self.buffer, row * self.pitch + run_of(line, self.line_lanes), held)

    def read(self, half: Index, term: Index, vector: Index, lanes: int) -> Value:
        return self.k.load(
            self.buffer, (half * self.depth + term) * self.pitch + run_of(vector, lanes)
        )


def run_of(vector: Index, lanes: int) -> Index:
    return vector * lanes + lane(lanes).index


@dataclass(frozen=True)
class Direct(_ContractSchedule):
    rows: int
    vectors: int
    steps: int
    """Blocks that each item does in turn, one below the other."""
    group_size: int
    cpu: bool = False

    @property
    def _grid(self) -> tuple[int, ...]:
        op = self.op
        panels = ceil_div(op.columns, self.vectors * self.lanes)
        return op.splits, op.batch, ceil_div(op.rows, self.rows * self.steps), panels

    @property
    def groups(self) -> int:
        return ceil_div(math.prod(self._grid), self.group_size)

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        k = elements.k
        with k.below("work", group * self.group_size + item, math.prod(self._grid)) as work:
            split, batch, band, panel = unflatten(work, self._grid)
            with k.loop("step", self.steps) as step:
                with k.below(
                    "block", band * self.steps + step, ceil_div(self.op.rows, self.rows)
                ) as block:
                    rows = [block * self.rows + n for n in range(self.rows)]
                    self._emit_block(
                        elements,
                        split,
                        batch,
                        rows,
                        [panel * self.vectors + n for n in range(self.vectors)],
                    )

    def _emit_block(
        self,
        elements: Elements,
        split: Index,
        batch: Index,
        rows: list[Index],
        vectors: list[Index],
    ) -> None:
        k, op, (left, right) = elements.k, self.op, self.operands
        block = Block(elements, self.part, self.rows, self.vectors, self.lanes)
        lines = [k.at_most("row", row, op.rows - 1) for row in rows]
        columns = [
            run_of(k.at_most("column", x, right.extent // self.lanes - 1), self.lanes)
            for x in vectors
        ]
        # The inner loop covers terms whose addresses are evenly spaced, so it divides nothing.
        options = divisors(gcd(op.chunk, op.length))
        inner = next(n for n in options if n == 1 or None not in left.strides(True, n))
        runs = op.chunk // inner
        with k.loop("run", op.length // inner, split * runs, split * runs + runs) as run:
            with k.loop("term", inner) as within:
                term = run * inner + within
                b = [elements.at(right.node, right.position(batch, x, term)) for x in columns]
                a = [elements.at(left.node, left.position(batch, x, term)) for x in lines]
                block.add_products(a, b, "fusable_multiply_add" if self.cpu else "multiply_add")
        if self.cpu and block.epilogue_steps > MOST_UNROLLED:
            block.write_in_a_loop(split, batch, rows[0].__add__, vectors)
        else:
            block.write(split, batch, rows, vectors)


def schedule_contraction(
    part: Part, target: Target, variant: Variant, group_size: int | None = None
) -> Tiled | Direct:
    """A part that shares its kernel with others is told its `group_size`."""
    node = part.members[0].node
    op = node.op
    assert isinstance(op, Contract)
    lanes = variant.lanes(target, node.dtype.itemsize)
    tiles = (
        ranked_tiles(op, node.dtype, target)
        if target.gpu and Workaround.NO_BARRIERS not in variant
        else []
    )
    if group_size:  # The parts share two buffers, each as large as any of them needs it.
        tiles = [
            x
            for x in tiles
            if x.group_size == group_size
            and 2 * max(x.local_bytes(node.dtype)) <= target.local_bytes
        ]
    if tiles:
        tile = variant.tile if isinstance(variant.tile, Tile) else tiles[0]
        if Workaround.OTHER_SCHEDULE in variant:
            tile = next((x for x in tiles if x.group_size <= 64 and x != tile), tile)
        return Tiled(
            part, op, lanes, tile, target.dialect.sinks_branches, target.unit.unrolled_terms
        )
    lanes = gcd(lanes, Operand(node.operands[1], op).extent)
    if target.gpu:
        return Direct(
            part,
            op,
            lanes,
            min(typical(op.rows), 4),
            4 // lanes,
            1,
            group_size or min(64, target.group_size),
        )
    rows = min(typical(op.rows), 4 if Workaround.OTHER_SCHEDULE in variant else CPU_ROWS)
    vectors = min(panel_width(op.columns, target) // lanes, 2)
    steps = min(max(CPU_TRIPS // typical(op.chunk), 1), ceil_div(typical(op.rows), rows), 32)
    return Direct(part, op, lanes, rows, vectors, steps, 1, cpu=True)
