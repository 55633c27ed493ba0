"""Tile shapes for contractions, and a model of their cost that picks good ones untuned.

A large tile reuses each loaded value more often, but leaves a small product with too few groups to
fill the device. So the model takes the longer of two times: that of the arithmetic, at the tile's
measured efficiency and with the groups that can be resident, and that of waiting for memory at each
step. Splitting the sum makes more groups, at the price of another launch to add up their results.

A sum can also be split within a group (CUTLASS's "sliced K"). The group's items form slices, each of
which takes a share of every step's terms, and they add up their results in local memory. That gives
a small product deep tiles, and so few steps to wait for, without another launch.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from gingham.base.dtypes import F32, DType
from gingham.base.target import ComputeUnit, Target, ceil_div
from gingham.graph.nodes import Contract, chunk_length
from gingham.graph.sizes import typical

PADDING = 4
"""Extra elements in each row of local memory, which spread transposed writes over its banks."""
LONGEST_CHUNK = 16384
"""Longer serial sums lose accuracy, and some drivers silently stop loops at 65,535 trips."""
CPU_CHUNK = 1024


class Tile(NamedTuple):
    """A group computes rows x columns results, `depth` terms at a time."""

    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int = 1

    @property
    def group_size(self) -> int:
        return self.slices * (self.rows // self.item_rows) * (self.columns // self.item_columns)

    def local_bytes(self, dtype: DType) -> tuple[int, int]:
        """For each operand. The slices' results take the left one's place."""
        left, right = (2 * self.depth * (lines + PADDING) for lines in (self.rows, self.columns))
        results = self.slices * self.rows * self.columns * (self.slices > 1)
        return max(left, results) * dtype.itemsize, right * dtype.itemsize

    def registers(self, dtype: DType) -> int:
        """Those of one item, roughly, beside what it fetches for the next step."""
        results = self.item_rows * self.item_columns
        return 2 * results * max(dtype.itemsize // 4, 1) + 32 * (results < 64)

    def most_resident(self, dtype: DType, unit: ComputeUnit) -> int:
        """The groups that a compute unit has room for."""
        by_registers = unit.registers // (self.registers(dtype) * self.group_size)
        return min(by_registers, unit.local_bytes // sum(self.local_bytes(dtype)))


# The share of a compute unit's peak that each tile reaches when enough groups are resident.
EFFICIENCY = {
    Tile(128, 128, 16, 8, 8): 0.72,
    Tile(128, 128, 8, 8, 8): 0.70,
    Tile(128, 64, 8, 8, 8): 0.66,
    Tile(64, 128, 8, 8, 8): 0.66,
    Tile(64, 64, 16, 8, 4): 0.56,
    Tile(64, 64, 8, 8, 8): 0.55,
    Tile(128, 32, 16, 8, 4): 0.50,
    Tile(32, 128, 16, 4, 8): 0.50,
    Tile(64, 64, 16, 4, 4): 0.48,
    Tile(64, 32, 16, 4, 4): 0.42,
    Tile(32, 64, 16, 4, 4): 0.42,
    Tile(32, 32, 16, 4, 4): 0.38,
    Tile(64, 16, 16, 4, 4): 0.30,
    Tile(16, 64, 16, 4, 4): 0.30,
    Tile(16, 16, 64, 4, 4, slices=4): 0.27,
    Tile(32, 32, 32, 2, 2): 0.22,
    Tile(16, 16, 32, 2, 2): 0.18,
    Tile(8, 8, 128, 2, 2, slices=4): 0.13,
    Tile(8, 8, 8, 2, 2): 0.05,
    Tile(4, 4, 4, 4, 4): 0.01,
}
# Where groups need more company, shallower tiles and smaller shares leave room for it. These are estimates.
LEAN = {
    Tile(128, 64, 8, 8, 4): 0.56,
    Tile(64, 128, 8, 4, 8): 0.56,
    Tile(64, 64, 8, 4, 4): 0.45,
    Tile(128, 32, 8, 4, 4): 0.42,
    Tile(32, 128, 8, 4, 4): 0.42,
    Tile(64, 32, 8, 4, 4): 0.39,
    Tile(32, 64, 8, 4, 4): 0.39,
    Tile(32, 32, 16, 2, 2): 0.21,
    Tile(64, 16, 16, 2, 2): 0.19,
    Tile(16, 64, 16, 2, 2): 0.19,
    Tile(16, 16, 8, 2, 2): 0.15,
}
TILES = EFFICIENCY | LEAN
LOAD_LATENCY = 700
"""Cycles that one step of a tile takes at the least, however little it computes."""
EPILOGUE_TERMS = 24
"""An item takes about as long to store a result as to add this many terms to it."""
LAUNCH = 16000
BYTES_PER_CYCLE = 12


def typical_product(op: Contract) -> Contract:
    """For the cost models, which need plain numbers."""
    extents = map(typical, (op.length, op.batch, op.rows, op.columns))
    return Contract(*extents, splits=typical(op.splits), fixed_chunk=op.fixed_chunk)


def fitting_tiles(op: Contract, dtype: DType, target: Target) -> list[Tile]:
    """Those that spill or starve are left out, if there are others."""
    unit, possible = target.unit, TILES if target.unit.is_tight else EFFICIENCY
    tiles = [
        tile
        for tile in possible
        if tile.group_size <= target.group_size
        and sum(tile.local_bytes(dtype)) <= target.local_bytes
        and tile.item_rows * tile.item_columns * dtype.itemsize <= 256
        and (op.splits == 1 or op.chunk % tile.depth == 0)
    ]

    def suits(tile: Tile) -> bool:
        wanted = min(ceil_div(unit.least_items, tile.group_size), groups_per_unit(op, tile, target))
        has_room = tile.most_resident(dtype, unit) >= wanted
        fetched = (tile.rows + tile.columns) * tile.depth // tile.group_size
        return has_room and tile.registers(dtype) + fetched <= unit.item_registers

    return list(filter(suits, tiles)) or tiles


def groups_per_unit(op: Contract, tile: Sequence[int], target: Target) -> int:
    tiles = ceil_div(op.rows, tile[0]) * ceil_div(op.columns, tile[1])
    return ceil_div(op.splits * op.batch * tiles, target.units)


def estimated_cycles(op: Contract, tile: Tile, target: Target) -> float:
    per_unit = groups_per_unit(op, tile, target)
    resident = max(min(per_unit, tile.most_resident(F32, target.unit)), 1)
    busy = min(resident * tile.group_size / target.unit.busy_items, 1) ** 0.5
    steps = ceil_div(op.chunk, tile.depth)
    terms = steps * tile.depth + EPILOGUE_TERMS * tile.slices
    arithmetic = tile.rows * tile.columns * terms / target.unit.lanes
    computing = per_unit * arithmetic / (TILES[tile] * busy)
    waiting = ceil_div(per_unit, resident) * (steps + 2) * LOAD_LATENCY
    return float(max(computing, waiting) + cycles_for_splitting(op, target))


def ranked_tiles(op: Contract, dtype: DType, target: Target) -> list[Tile]:
    """Those that fit the device, the most promising first."""
    tiles = fitting_tiles(op := typical_product(op), dtype, target)
    return sorted(tiles, key=lambda tile: estimated_cycles(op, tile, target))


def panel_width(columns: int, target: Target) -> int:
    """On a CPU, the columns that one item keeps in registers."""
    return target.vector_lanes * (2 if typical(columns) > target.vector_lanes else 1)


def whole_splits(length: int, wanted: int) -> int:
    """About `wanted` splits, none of them empty."""
    return ceil_div(length, chunk_length(length, max(wanted, 1)))


def possible_splits(length: int) -> list[int]:
    """Those worth comparing on a GPU."""
    fewest = ceil_div(length, LONGEST_CHUNK)
    wanted = {fewest, *(round(fewest * 1.25**power) for power in range(30))}
    return sorted({whole_splits(length, n) for n in wanted if n <= max(length // 64, fewest)})


def cycles_for_splitting(op: Contract, target: Target) -> float:
    """Those of storing the partial sums and adding them up."""
    traffic = 8 * op.splits * op.batch * op.rows * op.columns
    return (op.splits > 1) * (LAUNCH + traffic / (BYTES_PER_CYCLE * target.units))


@functools.lru_cache(maxsize=1024)
def best_splits(op: Contract, dtype: DType, target: Target, in_loop: bool = False) -> int:
    fewest = ceil_div(op.length, LONGEST_CHUNK)
    if not target.gpu:
        # Short chunks keep both operands in the cache, if the partial sums cost little.
        affordable = op.length * (op.rows + op.columns) // (4 * op.rows * op.columns)
        return whole_splits(op.length, max(fewest, min(op.length // CPU_CHUNK, affordable)))

    def cost(splits: int) -> float:
        split = Contract(op.length, op.batch, op.rows, op.columns, splits=splits)
        cycles = min(
            estimated_cycles(split, x, target) for x in fitting_tiles(split, dtype, target)
        )
        # A loop's trips are seldom long enough to hide the host's share of another launch.
        return cycles + LAUNCH / 2 * (in_loop and splits > 1)

    return min(possible_splits(op.length), key=cost)
