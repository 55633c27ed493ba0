"""The template for products and convolutions of narrow factors, on matrix units.

A group copies tiles of both operands to local memory, still narrow and lying as they do in their arrays,
since a matrix can be loaded either way. It fetches each step's factors into registers while the units work
on the step before. Each subgroup keeps a share of the results in matrix registers.

Which item holds which element of a matrix is the driver's secret. So at the end the totals pass through
local memory, from which each item takes ordinary vectors to the epilogue. Totals take so many registers that
few groups are resident to hide the epilogue's loads, so an item starts those of several vectors at once.
"""

import math
from dataclasses import dataclass

from gingham.base.dtypes import U32
from gingham.base.target import MatrixUnit, Target, ceil_div, power_of_two_below
from gingham.graph.access import footprint
from gingham.graph.fragment import Part
from gingham.graph.index import ZERO, Index, unflatten
from gingham.graph.nodes import Contract
from gingham.graph.sizes import gcd, typical
from gingham.kernels import ir
from gingham.kernels.builder import Value, lane
from gingham.kernels.contract import Operand, finish
from gingham.kernels.elements import Elements
from gingham.kernels.packed import joined, packed, words_in
from gingham.kernels.variant import Variant, Workaround
from gingham.passes.matrix_tiles import PADDING, MatrixTile, ranked_tiles

RUN_BYTES = 16
"""What an item copies at once."""
EPILOGUE_BYTES, EPILOGUE_NODES = 128, 200
"""What an item's registers can hold of the epilogue's inputs, and how much of it is worth unrolling."""
BAND = 8
"""Rows of tiles that neighbouring groups take, so that they find each other's factors in the cache."""
RULED_OUT_BY = {Workaround.NO_MATRIX_UNITS, Workaround.NO_BARRIERS, Workaround.NO_VECTORS}


@dataclass(frozen=True)
class Cooperative:
    part: Part
    op: Contract
    unit: MatrixUnit
    tile: MatrixTile
    stages: int
    """Steps that local memory holds. With two, one is filled while the other is read."""

    @property
    def group_size(self) -> int:
        return self.tile.subgroups * self.unit.items

    @property
    def _grid(self) -> tuple[int, ...]:
        op, rows = self.op, ceil_div(self.op.rows, self.tile.rows)
        band = gcd(rows, BAND)
        return op.splits, op.batch, rows // band, ceil_div(op.columns, self.tile.columns), band

    @property
    def groups(self) -> int:
        return math.prod(self._grid)

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        k, tile, unit = elements.k, self.tile, self.unit
        split, batch, band, tile_column, in_band = unflatten(group, self._grid)
        tile_row = band * self._grid[-1] + in_band
        size = max(self.stages * tile.step_bytes(unit), tile.result_bytes(unit))
        shared = k.local(U32, size // 4)
        left, right = (
            MatrixLoader(
                elements, Operand(node, self.op), unit, role, (tile[role], tile.depth), shared, item
            )
            for role, node in zip(ir.Role, self.part.members[0].node.operands, strict=False)
        )
        step_words = tile.step_bytes(unit) // 4
        right_start = tile.factor_bytes(tile.rows, unit) // 4

        def fetch(step: Index) -> None:
            left.fetch(batch, tile_row * tile.rows, step * tile.depth)
            right.fetch(batch, tile_column * tile.columns, step * tile.depth)

        def publish(stage: Index) -> None:
            left.publish(stage * step_words)
            right.publish(stage * step_words + right_start)

        down, across = divmod(item // unit.items, tile.columns // tile.share_columns)
        rows = [down * tile.share_rows + n for n in range(0, tile.share_rows, unit.rows)]
        columns = [
            across * tile.share_columns + n for n in range(0, tile.share_columns, unit.columns)
        ]
        totals = [[k.cleared(unit) for _ in columns] for _ in rows]

        steps, all_steps = ceil_div(self.op.chunk, tile.depth), ceil_div(self.op.length, tile.depth)
        first = split * steps
        fetch(k.define("step", first, all_steps))
        publish(ZERO)
        k.keyword("barrier")
        is_ragged = self.op.splits * steps != all_steps
        stop = k.at_most("steps", all_steps - first, steps) if is_ragged else ZERO + steps
        with k.loop("step", steps, stop=stop) as step:
            if steps != 1:  # The last step's fetch is for nothing, and costs less than a branch.
                fetch(k.at_most("ahead", first + step + 1, all_steps - 1))
            start = step % self.stages * step_words
            with k.loop("term", tile.depth // unit.depth, unroll=tile.depth // unit.depth) as nth:
                term = nth * unit.depth
                lefts = [left.read(start, row, term) for row in rows]
                for column, same_column in zip(columns, zip(*totals, strict=True), strict=True):
                    factor = right.read(start + right_start, column, term)
                    for total, other in zip(same_column, lefts, strict=True):
                        k.emit(ir.MultiplyMatrices(total, other, factor))
            if steps != 1 and self.stages == 1:
                k.keyword("barrier")
            if steps != 1:
                publish((step + 1) % self.stages)
            k.keyword("barrier")

        top, leftmost = tile_row * tile.rows + rows[0], tile_column * tile.columns + columns[0]
        with k.loop("strip", len(rows)) as strip:
            corner = split, batch, top + strip * unit.rows, leftmost
            self.write(elements, shared, totals, strip, corner, item)

    def write(
        self,
        elements: Elements,
        shared: ir.Buffer,
        totals: list[list[ir.Matrix]],
        strip: Index,
        corner: tuple[Index, Index, Index, Index],
        item: Index,
    ) -> None:
        """A strip is one row of a subgroup's matrices. Registers have no addresses, so branches choose it."""
        k, op, unit, share = elements.k, self.op, self.unit, self.tile.share_columns
        (split, batch, top, leftmost), (subgroup, mate) = corner, divmod(item, unit.items)
        pitch, lanes = share + PADDING // 4, gcd(4, op.columns)
        own, runs = subgroup * unit.rows * pitch, op.columns // lanes
        for number, matrices in enumerate(totals):
            with k.when(k.holds([strip - number, number - strip])):
                for nth, matrix in enumerate(matrices):
                    k.emit(ir.StoreMatrix(shared, k.named(own + nth * unit.columns), pitch, matrix))
        k.keyword("barrier")
        vectors = ceil_div(unit.rows * share // lanes, unit.items)
        together = math.gcd(vectors, self._vectors_at_once(lanes))
        with k.loop("trip", vectors // together) as trip:
            due = []
            for turn in range(together):
                down, across = divmod((trip * together + turn) * unit.items + mate, share // lanes)
                row, run = top + down, leftmost // lanes + across
                is_real = k.holds([unit.rows - 1 - down, op.rows - 1 - row, runs - 1 - run])
                # Past the edge it reads the last vector again, since a branch would delay the loads.
                column = k.at_most("column", run, runs - 1) * lanes + lane(lanes).index
                point = split, batch, k.at_most("row", row, op.rows - 1), column
                elements.prefetch(self.part, dict(zip(self.part.axes, point, strict=False)))
                due.append((is_real, point, own + down * pitch + across * lanes))
            for is_real, point, place in due:
                with k.when(is_real):
                    total = k.load(shared, place + lane(lanes).index)
                    finish(
                        elements, self.part, point, total.bitcast(self.part.members[0].node.dtype)
                    )
        k.keyword("barrier")

    def _vectors_at_once(self, lanes: int) -> int:
        size = self.part.members[0].node.size
        read = footprint(self.part.elementwise_inputs).accesses
        # What is broadcast comes from the cache.
        varying = {x.node for x in read if 16 * typical(x.node.size) >= typical(size)}
        room = EPILOGUE_BYTES // max(lanes * sum(x.dtype.itemsize for x in varying), 1)
        return power_of_two_below(min(room, EPILOGUE_NODES // len(self.part.members)))


class MatrixLoader:
    """One operand's tile. Its rows in local memory run along the terms, or else along the lines."""

    def __init__(
        self,
        elements: Elements,
        operand: Operand,
        unit: MatrixUnit,
        role: ir.Role,
        shape: tuple[int, int],
        shared: ir.Buffer,
        item: Index,
    ) -> None:
        """The tile's `shape` is its lines and its terms."""
        k = elements.k
        self.elements = elements
        self.operand = operand
        self.unit = unit
        self.role = role
        self.shared = shared
        self.dtype, self.along_terms = operand.node.dtype, operand.runs_along_terms()
        rows, length = shape if self.along_terms else shape[::-1]
        self.pitch = words_in(length, self.dtype) + PADDING // 4
        extent = unit.depth if self.along_terms else (unit.rows, unit.columns)[role]
        self.run = min(RUN_BYTES // self.dtype.itemsize, extent)
        runs = rows * length // self.run
        self._shares: list[tuple[Index, Index, Value, Index]] = []
        for start in range(0, runs, item.high + 1):
            # With fewer runs than items, the spare items repeat the work and store nothing.
            row, run = divmod((item + start) % runs, length // self.run)
            held = k.variable(k.literal(0, U32), words_in(self.run, self.dtype))
            self._shares.append((row, run * self.run, held, runs - 1 - item - start))

    def fetch(self, batch: Index, first_line: Index, first_term: Index) -> None:
        """A run is read in pieces, none of which the operand's edge can cut."""
        count = gcd(self.run, self.operand.op.length if self.along_terms else self.operand.extent)
        for row, within, held, _ in self._shares:
            pieces = []
            for offset in range(0, self.run, count):
                line, term = (row, within + offset) if self.along_terms else (within + offset, row)
                pieces.append(self._piece(batch, first_line + line, first_term + term, count))
            held.set(joined(pieces, count, self.dtype))

    def _piece(self, batch: Index, line: Index, term: Index, count: int) -> Value:
        """Terms past the end are zero. Lines past it repeat the last, and their results are dropped."""
        k, operand = self.elements.k, self.operand
        lines, terms = (1, count) if self.along_terms else (count, 1)
        line = k.at_most("line", line // lines, operand.extent // lines - 1) * lines
        piece = k.variable(k.literal(0, U32), words_in(count, self.dtype))
        with k.below("term", term // terms, operand.op.length // terms) as inside:
            term = inside * terms + lane(terms).index
            position = operand.position(batch, line + lane(lines).index, term)
            piece.set(packed(self.elements, operand.node, position, count))
        return piece

    def _address(self, start: Index, row: Index, within: Index) -> Index:
        return start + row * self.pitch + within // (4 // self.dtype.itemsize)

    def publish(self, start: Index) -> None:
        """To local memory, from the word `start` on."""
        k = self.elements.k
        for row, within, held, spare in self._shares:
            with k.when(k.holds([spare])):
                k.store(
                    self.shared, self._address(start, row, within) + lane(held.lanes).index, held
                )

    def read(self, start: Index, line: Index, term: Index, is_turned: bool = False) -> ir.Matrix:
        """If it `is_turned`, the tile's terms are taken as lines."""
        k, place, along_terms = self.elements.k, (line, term), self.along_terms != is_turned
        address = k.named(self._address(start, *(place if along_terms else place[::-1])))
        matrix = k.matrix(self.unit, self.role)
        k.emit(ir.LoadMatrix(matrix, self.shared, address, self.pitch, along_terms))
        return matrix


def schedule_on_units(part: Part, target: Target, variant: Variant) -> Cooperative | None:
    """None leaves the part to the other templates, which widen its factors."""
    if part.narrow_factors is None or RULED_OUT_BY & variant.workarounds:
        return None
    unit, op = target.dialect.unit_for(part.narrow_factors.name), part.members[0].node.op
    assert isinstance(op, Contract)
    if not (unit and (tiles := ranked_tiles(op, unit, target))):
        return None
    tile = variant.tile if isinstance(variant.tile, MatrixTile) else tiles[0]
    if Workaround.OTHER_SCHEDULE in variant:
        tile = min(tiles, key=lambda x: (x == tile, x.subgroups))
    stages = (
        2
        if typical(op.chunk) > tile.depth and 2 * tile.step_bytes(unit) <= target.local_bytes
        else 1
    )
    return Cooperative(part, op, unit, tile, stages)
