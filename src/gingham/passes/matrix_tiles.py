"""Tile shapes for contractions on matrix units, and a model of their cost.

Matrix units do several times the arithmetic of a device's other lanes, so feeding them is what takes time.
A step of a tile costs the most of three things: the units' work, its subgroups' reads of local memory,
which large shares make fewer, and the copy of its factors from the cache, which large tiles make smaller.
The groups that are resident together also wait for memory once in each step, which deep tiles make rarer.
The rates were fitted to an H200. They rank tiles, and do not predict times.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from gingham.base.target import MatrixUnit, Target, ceil_div
from gingham.graph.nodes import Contract
from gingham.passes.tiles import (
    LOAD_LATENCY,
    cycles_for_splitting,
    groups_per_unit,
    possible_splits,
    typical_product,
)

PADDING = 16
"""Extra bytes in each row of local memory, which spread a matrix's rows over its banks."""
LOCAL_BYTES_PER_CYCLE, CACHE_BYTES_PER_CYCLE = 128, 40
RESULTS_PER_CYCLE = 4
OTHER_REGISTERS = 64
"""An item's, beside its totals and the next step's factors."""
DEEPEST_SCORES = 256
"""Attention keeps its queries in registers, which hold no more terms than this."""
MOST_MATRICES_ON_A_CPU = 4
"""In a share. Its driver spells each product out, and takes a tenth of a second to compile it."""


class MatrixTile(NamedTuple):
    """A group computes rows x columns results, `depth` terms at a time, and each subgroup a share."""

    rows: int
    columns: int
    depth: int
    share_rows: int
    share_columns: int

    @property
    def subgroups(self) -> int:
        return (self.rows // self.share_rows) * (self.columns // self.share_columns)

    def factor_bytes(self, lines: int, unit: MatrixUnit) -> int:
        return factor_bytes(lines, self.depth, unit)

    def step_bytes(self, unit: MatrixUnit) -> int:
        return self.factor_bytes(self.rows, unit) + self.factor_bytes(self.columns, unit)

    def result_bytes(self, unit: MatrixUnit) -> int:
        """Each subgroup passes one row of its matrices at a time through local memory."""
        return self.subgroups * unit.rows * (4 * self.share_columns + PADDING)


TILES = [
    MatrixTile(128, 256, 32, 64, 64),
    MatrixTile(256, 128, 32, 64, 64),
    MatrixTile(128, 128, 64, 64, 64),
    MatrixTile(128, 128, 32, 64, 64),
    MatrixTile(128, 128, 32, 64, 32),
    MatrixTile(128, 64, 64, 64, 32),
    MatrixTile(128, 64, 32, 64, 32),
    MatrixTile(64, 128, 64, 32, 64),
    MatrixTile(64, 128, 32, 32, 64),
    MatrixTile(128, 32, 32, 32, 32),
    MatrixTile(32, 128, 32, 32, 32),
    MatrixTile(64, 64, 64, 32, 32),
    MatrixTile(64, 64, 32, 32, 32),
    MatrixTile(32, 32, 64, 16, 16),
    MatrixTile(32, 32, 32, 16, 16),
    MatrixTile(16, 16, 32, 16, 16),
]


def _itemsize(unit: MatrixUnit) -> int:
    return np.dtype(unit.factors).itemsize


def factor_bytes(lines: int, depth: int, unit: MatrixUnit) -> int:
    """Of one operand's tile, whichever way it lies."""
    return lines * depth * _itemsize(unit) + max(lines, depth) * PADDING


def fitting_tiles(op: Contract, unit: MatrixUnit, target: Target) -> list[MatrixTile]:
    on_a_cpu = MOST_MATRICES_ON_A_CPU * unit.rows * unit.columns
    most_totals = target.unit.item_registers // 2 * unit.items
    largest_share = on_a_cpu if target.emulated_barriers else most_totals
    return [
        tile
        for tile in TILES
        if not (tile.share_rows % unit.rows or tile.share_columns % unit.columns)
        and tile.depth % unit.depth == 0
        and tile.share_rows * tile.share_columns <= largest_share
        and tile.subgroups * unit.items <= target.group_size
        and max(tile.step_bytes(unit), tile.result_bytes(unit)) <= target.local_bytes
        and (op.splits == 1 or op.chunk % tile.depth == 0)
    ]


def estimated_cycles(op: Contract, tile: MatrixTile, unit: MatrixUnit, target: Target) -> float:
    per_unit, area = groups_per_unit(op, tile, target), tile.rows * tile.columns
    line = tile.depth * _itemsize(unit)
    copied = (tile.rows + tile.columns) * line
    read = tile.subgroups * (tile.share_rows + tile.share_columns) * line
    registers = area + copied // 4 + OTHER_REGISTERS * tile.subgroups * unit.items
    local_bytes = min(2 * target.local_bytes, target.unit.local_bytes)
    room = min(target.unit.registers // registers, local_bytes // tile.step_bytes(unit))
    resident = max(min(per_unit, room), 1)
    step = max(
        area * line / 2 / target.unit.matrix_products / min(resident * tile.subgroups / 4, 1),
        (copied + read) / LOCAL_BYTES_PER_CYCLE,
        copied / CACHE_BYTES_PER_CYCLE,
    )
    steps = ceil_div(op.chunk, tile.depth)
    computing = per_unit * (steps * step + area / RESULTS_PER_CYCLE)
    waiting = ceil_div(per_unit, resident) * (steps + 2) * LOAD_LATENCY
    return computing + waiting + cycles_for_splitting(op, target)


def ranked_tiles(op: Contract, unit: MatrixUnit, target: Target) -> list[MatrixTile]:
    """Those that fit the device, the most promising first."""
    tiles = fitting_tiles(op := typical_product(op), unit, target)
    return sorted(tiles, key=lambda tile: estimated_cycles(op, tile, unit, target))


@functools.lru_cache(maxsize=1024)
def best_splits(op: Contract, unit: MatrixUnit, target: Target) -> int:
    options = (dataclasses.replace(op, splits=x) for x in possible_splits(op.length))
    costs = (
        (estimated_cycles(x, tile, unit, target), x.splits)
        for x in options
        for tile in fitting_tiles(x, unit, target)
    )
    return min(costs)[1]
