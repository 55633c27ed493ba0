"""Scatter without atomics: updates are sorted by destination, so every run gives the same bits.

The sort is left out only where no two updates can meet, as in `x.at[::2]`. That is proved from the
indices. A program's own `unique_indices` is not believed, since a false one would be a race.
"""

import math
from collections.abc import Sequence

from gingham.base.dtypes import BOOL, I32, I64, extremes, is_integer
from gingham.graph.access import operand_positions
from gingham.graph.index import ZERO, Index, flatten, is_injective
from gingham.graph.lowering.control import repeat
from gingham.graph.lowering.indexing import Indexing, take_along
from gingham.graph.lowering.reductions import separated, trace_combiner
from gingham.graph.lowering.sorting import argsort
from gingham.graph.nodes import Constant, Elementwise, Iota, Node, Scatter, View, element
from gingham.graph.tensor import Function, Shape, Tensor, from_index, full, iota, scalar, where


def scatter(
    operands: Sequence[Tensor],
    indices: Tensor,
    all_updates: Sequence[Tensor],
    indexing: Indexing,
    function: Function,
) -> list[Tensor]:
    operand, updates = operands[0], all_updates[0]
    if not operand.size or not updates.size:
        return list(operands)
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
    tables = [
        x.astype(into.dtype).transpose(*x.other_axes(*row_axes), *row_axes).reshape(count, width)
        for x, into in zip(all_updates, operands, strict=True)
    ]
    unique = _never_meet(operand, indices, indexing, shape)
    if not unique:
        order = argsort([rows], lambda a, b: [a < b])
        rows, tables = take_along(rows, order, 0), [_take_rows(x, order) for x in tables]
    functions = separated(function, [x.dtype for x in operands])
    if functions is None:
        rows, tables = _final_values(operands, rows, tables, function)
        functions, unique = [lambda _, new: [new]] * len(operands), True
    results = []
    for x, table, alone in zip(operands, tables, functions, strict=True):
        op = Scatter(width, trace_combiner(alone, [x.dtype]), unique)
        results.append(Tensor(Node(op, [x.node, rows.node, table.node], x.dtype, x.size), x.shape))
    return results


def _take_rows(table: Tensor, rows: Tensor) -> Tensor:
    return take_along(table, rows.broadcast((rows.size, table.shape[1]), [0]), 0)


def _final_values(
    operands: Sequence[Tensor], rows: Tensor, tables: Sequence[Tensor], function: Function
) -> tuple[Tensor, list[Tensor]]:
    """For a combiner that mixes its operands: what each destination ends up as, at its last update.

    Each round combines an update with the one twice as far back in the same run.
    """
    count, width = tables[0].shape
    here = iota((count,), 0)

    def double(power: Tensor, *own: Tensor) -> list[Tensor]:
        back = here - (scalar(1, I32) << power)
        same_run = ((back >= 0) & take_along(rows, back, 0).eq(rows)).reshape(count, 1)
        combined = function(*(_take_rows(x, back) for x in own), *own)
        return [where(same_run, new, old) for new, old in zip(combined, own, strict=True)]

    totals = repeat((count - 1).bit_length(), double, tables)
    present = (_take_rows(x.reshape(x.size // width, width), rows) for x in operands)
    is_last = rows.ne(rows.pad_axis(0, -1, 1, -1))
    return where(is_last, rows, -1), list(function(*present, *totals))


def _never_meet(operand: Tensor, indices: Tensor, indexing: Indexing, shape: Shape) -> bool:
    """Whether the coordinates that do not depend on data already tell all updates apart."""
    if all(n == 1 or axis in indexing.window_axes for axis, n in enumerate(shape)):
        return True
    here, known = element(math.prod(shape)), []
    starts = indexing.starts(indices, shape)
    for axis, offset in enumerate(indexing.offsets(operand, shape)):
        start = _as_index(starts[axis].node, here.index) if axis in starts else ZERO
        if start is not None:
            known.append(offset + start)
    # Gaps between the axes keep their digits from being joined.
    return is_injective(flatten(known, [2 * (x.high - x.low + 1) for x in known]), here)


def _as_index(node: Node, position: Index, depth: int = 16) -> Index | None:
    """The integer at `position`, if it is made of iotas and constants, and nothing wraps."""
    if not depth or not is_integer(node.dtype):
        return None

    def operand(number: int) -> Index | None:
        at = operand_positions(node, position)[number]
        return _as_index(node.operands[number], at, depth - 1)

    value = None
    match node.op:
        case Constant() if not position.terms and 0 <= position.offset < node.size:
            value = ZERO + int(node.values[position.offset])
        case Iota(index):
            value = node.at(index, position)
        case View(pieces):
            for number, piece in enumerate(pieces):
                conditions = [node.at(x, position) for x in piece.conditions]
                if all(x.high >= 0 for x in conditions):
                    return operand(number) if all(x.low >= 0 for x in conditions) else None
        case Elementwise("convert"):
            value = operand(0)
        case Elementwise("add" | "multiply" as name):
            if (a := operand(0)) is None or (b := operand(1)) is None:
                return None
            if name == "add":
                value = a + b
            elif not (a.terms and b.terms):
                value = b * a.offset if b.terms else a * b.offset
    lowest, highest = extremes(node.dtype)
    return value if value is not None and lowest <= value.low and value.high <= highest else None


def _destinations(
    operand: Tensor,
    indices: Tensor,
    indexing: Indexing,
    shape: Shape,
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
