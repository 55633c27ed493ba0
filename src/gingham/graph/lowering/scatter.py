"""Scatter without atomics: updates are sorted by destination, so every run gives the same bits."""

import math

from gingham.base.dtypes import BOOL, I32, I64
from gingham.graph.index import flatten
from gingham.graph.lowering.indexing import Indexing, take_along
from gingham.graph.lowering.reductions import trace_combiner
from gingham.graph.lowering.sorting import argsort
from gingham.graph.nodes import Node, Scatter
from gingham.graph.tensor import Function, Tensor, from_index, full, where


def scatter(
    operand: Tensor,
    indices: Tensor,
    updates: Tensor,
    indexing: Indexing,
    function: Function,
    unique: bool,
) -> Tensor:
    if not operand.size or not updates.size:
        return operand
    spanned = operand.other_axes(*indexing.collapsed_axes, *indexing.batch_axes)
    window_of = dict(zip(spanned, indexing.window_axes, strict=True))

    # Trailing axes that every update covers whole form a row, which needs just one destination.
    row_axes: list[int] = []
    for axis in reversed(range(operand.rank)):
        whole = axis in window_of and updates.shape[window_of[axis]] == operand.shape[axis]
        if not whole or axis in indexing.indexed_axes:
            break
        row_axes.insert(0, window_of[axis])
    width = math.prod(updates.extents(row_axes))
    count = updates.size // width
    sizes = [updates.shape[window_of[a]] if a in window_of else 1 for a in range(operand.rank)]
    shape = tuple(1 if axis in row_axes else n for axis, n in enumerate(updates.shape))
    rows = _destinations(operand, indices, indexing, shape, sizes, len(row_axes)).reshape(count)
    updates = updates.transpose(*updates.other_axes(*row_axes), *row_axes).reshape(count, width)

    unique = unique or math.prod(_batch_extents(shape, indexing)) == 1
    if not unique:
        order = argsort([rows], lambda a, b: [a < b])
        rows = take_along(rows, order, 0)
        updates = take_along(updates, order.broadcast(updates.shape, [0]), 0)
    op = Scatter(width, trace_combiner(function, [operand.dtype]), unique)
    operands = [operand.node, rows.node, updates.astype(operand.dtype).node]
    return Tensor(Node(op, operands, operand.dtype, operand.size), operand.shape)


def _batch_extents(shape: tuple[int, ...], indexing: Indexing) -> list[int]:
    return [n for axis, n in enumerate(shape) if axis not in indexing.window_axes]


def _destinations(
    operand: Tensor,
    indices: Tensor,
    indexing: Indexing,
    shape: tuple[int, ...],
    sizes: list[int],
    row_rank: int,
) -> Tensor:
    """The row that each update goes to, or -1 if any of its window lies outside, as XLA has it."""
    outer = operand.shape[: operand.rank - row_rank]
    dtype = I32 if operand.size < 2**31 else I64
    row = from_index(shape, flatten(indexing.offsets(operand, shape)[: len(outer)], outer), dtype)
    inside = full(shape, True, BOOL)
    for axis, start in indexing.starts(indices, shape).items():
        start = start.astype(I32 if start.dtype.itemsize < 4 else start.dtype)
        inside &= (start >= 0) & (start <= operand.shape[axis] - sizes[axis])
        row += start.astype(dtype) * math.prod(outer[axis + 1 :])
    return where(inside, row, -1)
