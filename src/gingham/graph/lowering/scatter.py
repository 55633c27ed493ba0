"""Scatter without atomics: updates are sorted by destination, so every run gives the same bits.

The sort is left out only where no two updates can meet, as in `x.at[::2]`. That is proved from the
indices. A program's own `unique_indices` is not believed, since a false one would be a race.

Updates to one row then form a run, which may be most of them. So they are cut into chunks, and an item takes
a chunk. Where a chunk begins within a run, that piece is summed into the chunk's carry. All other pieces go
straight to their rows. The carries are the updates of a much shorter scatter, which is done in the same way:

    rows       1 1 2 2 | 2 2 2 2 | 2 3 3 4
    directly   1 1 2 2 | . . . . | . 3 3 4
    carries to    .    |    2    |    2

That regroups the terms, so a user's own combiner, of which nothing is known, takes each run in order.
"""

import math
from collections.abc import Sequence

from gingham.base.dtypes import BOOL, I32, I64, extremes, is_float, is_integer, unsigned
from gingham.base.target import ceil_div
from gingham.graph.access import operand_positions
from gingham.graph.index import ZERO, Index, flatten, is_injective
from gingham.graph.lowering.control import repeat
from gingham.graph.lowering.indexing import Indexing, take_along
from gingham.graph.lowering.radix import Key, order_by
from gingham.graph.lowering.reductions import identity, monoid, separated, trace_combiner
from gingham.graph.nodes import Constant, Elementwise, Iota, Node, Scatter, View, element
from gingham.graph.sizes import bounded, is_symbolic, upper_bound
from gingham.graph.tensor import (
    Function,
    Shape,
    Tensor,
    coordinates,
    from_index,
    full,
    iota,
    scalar,
    where,
)

CHUNK = 32
LONGEST_RUN = 64
"""So few updates are not worth cutting up."""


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
    if len(operands) == 1 and _is_one_to_a_line(operand, indexing, shape, width):
        return [_by_comparing(operand, rows, tables[0], function)]
    if not unique:
        key = Key(
            (rows + 1).bitcast(unsigned(rows.dtype)),
            upper_bound(operand.size // width).bit_length(),
        )
        order = order_by([key])
        rows, tables = take_along(rows, order, 0), [_take_rows(x, order) for x in tables]
    functions = separated(function, [x.dtype for x in operands])
    if functions is None:
        rows, tables = _final_values(operands, rows, tables, function)
        functions, unique = [lambda _, new: [new]] * len(operands), True
    return [
        _node(x, rows, table, alone, 1) if unique else _apply_runs(x, rows, table, alone)
        for x, table, alone in zip(operands, tables, functions, strict=True)
    ]


def _is_one_to_a_line(operand: Tensor, indexing: Indexing, shape: Shape, width: int) -> bool:
    """Each line along the last axis of a uniform array gets one update, as the gradient of a label's does."""
    *outer, _ = indexing.offsets(operand, shape) or [ZERO]
    return (
        width == 1
        and list(indexing.indexed_axes) == [operand.rank - 1]
        and operand.rank - 1 in indexing.collapsed_axes
        and operand.node.plain_address == ZERO
        and math.prod(shape) * operand.shape[-1] == operand.size
        and flatten(outer, operand.shape[:-1]) == element(math.prod(shape)).index
    )


def _by_comparing(operand: Tensor, rows: Tensor, table: Tensor, function: Function) -> Tensor:
    """Elementwise, so the result need never be stored."""
    base = operand.reshape(rows.size, operand.shape[-1])
    here = from_index(base.shape, element(base.size).index, rows.dtype)
    (combined,) = function(base.slice_axis(1, range(1)), table)
    return where(here.eq(rows.reshape(rows.size, 1)), combined, base).reshape(*operand.shape)


def _node(
    base: Tensor, rows: Tensor, table: Tensor, function: Function, chunk: int | None
) -> Tensor:
    op = Scatter(table.shape[1], trace_combiner(function, [base.dtype]), chunk)
    return Tensor(Node(op, [base.node, rows.node, table.node], base.dtype, base.size), base.shape)


def _apply_runs(base: Tensor, rows: Tensor, table: Tensor, function: Function) -> Tensor:
    """Equal rows are adjacent."""
    combiner = trace_combiner(function, [base.dtype])
    if combiner.results == combiner.parameters[1:]:
        return _node(base, _at_ends(rows), table, function, 1)
    if combiner == trace_combiner(monoid("subtract"), [base.dtype]):
        return _apply_runs(base, rows, -table, monoid("add"))
    (count, width), name = table.shape, combiner.monoid
    if name is None or bounded(count, LONGEST_RUN):
        return _node(base, rows, table, function, None)
    chunks = ceil_div(count, CHUNK)
    before = rows.pad_axis(0, 1, 0, -1).slice(slice(0, count, CHUNK))
    chunk = coordinates((count,))[0] // CHUNK
    continues = rows.eq(before.read_at((count,), [chunk])) & (rows >= 0)
    nothing = -0.0 if name == "add" and is_float(base.dtype) else identity(name, base.dtype)
    carries = full((chunks, width), nothing, base.dtype)
    own_chunk = where(continues, from_index((count,), chunk), -1)
    carries = _node(carries, own_chunk, table, function, CHUNK)
    base = _node(base, where(continues, -1, rows), table, function, CHUNK)
    carried_to = where(before.eq(rows.slice(slice(0, count, CHUNK))), before, -1)
    return _apply_runs(base, carried_to, carries, function)


def _at_ends(rows: Tensor) -> Tensor:
    """Drops all but the last update of each run."""
    return where(rows.ne(rows.pad_axis(0, -1, 1, -1)), rows, -1)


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

    totals = repeat(upper_bound(count - 1).bit_length(), double, tables)
    present = (_take_rows(x.reshape(x.size // width, width), rows) for x in operands)
    return _at_ends(rows), list(function(*present, *totals))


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
        case Constant() if (
            not (position.terms or is_symbolic(position.offset))
            and 0 <= position.offset < node.size
        ):
            value = ZERO + int(node.values[position.offset])
        case Iota(index):
            value = node.at(index, position)
        case View(pieces):
            for number, piece in enumerate(pieces):
                conditions = [node.at(x, position) for x in piece.conditions]
                if all(x.may_hold for x in conditions):
                    return operand(number) if all(x.holds for x in conditions) else None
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
