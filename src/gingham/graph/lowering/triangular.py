"""Cholesky factorisation and triangular solves, in blocks, so that matrix products do nearly all the work.

`Cholesky` and `Solve` nodes take the small blocks on the diagonal. A loop goes from one block to the next. It
first takes away what the finished blocks contribute, by a product with all the results, of which the
unfinished ones are still zero. So every trip has the same shapes, and the same few kernels.

Those zeros would be most of a large factorisation's work. So it is cut into a few wide panels, and each
panel's contribution to the rest of the matrix is one product.

Complex blocks have no node, and take a launch for each row.
"""

import functools
import math
from collections.abc import Callable, Sequence

from gingham.base.dtypes import F64, I32, widened
from gingham.base.target import ceil_div
from gingham.graph.lowering import complex
from gingham.graph.lowering.complex import (
    Complex,
    Number,
    choose,
    conjugate_of,
    each_part,
    from_parts,
    part_by_part,
    parts,
)
from gingham.graph.lowering.contractions import contract
from gingham.graph.lowering.control import repeat
from gingham.graph.lowering.indexing import dynamic_slice, dynamic_update_slice
from gingham.graph.nodes import Cholesky, Node, Solve
from gingham.graph.tensor import Kept, Tensor, apply, concatenate, full, iota, scalar, where

NARROWEST_PANEL, MOST_PANELS = 512, 8


def block_size(x: Number) -> int:
    """The largest that fits in any device's local memory."""
    return 32 if parts([x])[0].dtype == F64 else 64


def _arithmetic(name: str, a: Number, b: Number) -> Number:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return apply(name, a, b)
    return {"subtract": Complex.__sub__, **complex.FUNCTIONS}[name](Complex.of(a), Complex.of(b))


def transposed(x: Number, conjugate: bool = False) -> Number:
    x = conjugate_of(x) if conjugate else x
    return each_part(x, lambda part: part.move_axis(-1, -2))


def _less_product(x: Number, a: Number, b: Number) -> Number:
    """x - a @ b.T, for batches of matrices."""

    def product(left: Tensor, right: Tensor) -> Tensor:
        return contract(left, right, left.dtype)

    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return _arithmetic("subtract", x, product(a, b))
    return _arithmetic("subtract", x, complex.bilinear(product, Complex.of(a), Complex.of(b)))


def _split(x: Tensor, axis: int, size: int, number: Tensor) -> tuple[Tensor, list[Tensor]]:
    """With that axis as two, which shows that a block starts at a multiple of its size."""
    starts = [scalar(0, I32)] * (x.rank + 1)
    starts[axis] = number
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :]), starts


def block_of(x: Tensor, axis: int, size: int, number: Tensor) -> Tensor:
    blocks, starts = _split(x, axis, size, number)
    block = dynamic_slice(blocks, starts, (*x.shape[:axis], 1, *blocks.shape[axis + 1 :]))
    return block.reshape(*x.shape[:axis], *blocks.shape[axis + 1 :])


def _block(x: Number, axis: int, size: int, number: Tensor) -> Number:
    return each_part(x, lambda part: block_of(part, axis, size, number))


def _with_block(x: Number, axis: int, number: Tensor, block: Number) -> Number:
    def updated(part: Tensor, new: Tensor) -> Tensor:
        blocks, starts = _split(part, axis, new.shape[axis], number)
        new = new.reshape(*new.shape[:axis], 1, *new.shape[axis:])
        return dynamic_update_slice(blocks, new, starts).reshape(*part.shape)

    return part_by_part(updated, x, block)


def _steps(count: int, step: Callable[[Tensor, Number], Number], x: Number) -> Number:
    def body(number: Tensor, *state: Tensor) -> list[Tensor]:
        return parts([step(number, from_parts(state, [x.dtype])[0])])

    return from_parts(repeat(count, body, parts([x])), [x.dtype])[0]


def _zeros_like(x: Number) -> Number:
    return each_part(x, lambda part: full(part.shape, 0, part.dtype))


def _cut(x: Number, rows: Kept, columns: Kept) -> Number:
    return each_part(x, lambda part: part.slice(slice(part.shape[0]), rows, columns))


def _as_batch(x: Number) -> Number:
    """Of matrices, in a type that devices compute in."""
    shape = (math.prod(x.shape[:-2]), *x.shape[-2:])
    return each_part(x, lambda part: part.astype(widened(part.dtype)).reshape(*shape))


def _as_given(x: Number, like: Number) -> Number:
    return part_by_part(lambda part, old: part.astype(old.dtype).reshape(*old.shape), x, like)


def in_whole_blocks(a: Number) -> Number:
    """Square matrices, continued with ones along the diagonal."""
    order = a.shape[-1]
    spare = (0, -order % block_size(a), 0)
    padded = each_part(a, lambda part: part.pad(0, [(0, 0, 0), spare, spare]))
    rows, columns = iota(padded.shape, 1), iota(padded.shape, 2)
    real, *imaginary = parts([padded])
    real = where(rows.eq(columns) & (rows >= order), 1, real)
    return from_parts([real, *imaginary], [a.dtype])[0] if spare[1] else a


# Cholesky


def cholesky(a: Number, lower: bool) -> Number:
    """A matrix that is not positive definite gives NaN."""
    if 0 in a.shape:
        return a
    matrices, order = _as_batch(a if lower else transposed(a, conjugate=True)), a.shape[-1]
    if order <= block_size(matrices):
        factor = _factor_block(matrices)
    else:
        factor = _cut(_factor_panels(in_whole_blocks(matrices)), range(order), range(order))
    # A pivot that fails spoils all later ones.
    last = parts([_cut(factor, *[range(order - 1, order)] * 2)])[0]
    is_lower = iota(factor.shape, 1) >= iota(factor.shape, 2)
    factor = each_part(factor, lambda x: where(last.ne(last), math.nan, where(is_lower, x, 0)))
    return _as_given(factor if lower else transposed(factor, conjugate=True), a)


def _factor_panels(a: Number) -> Number:
    """What lies above the diagonal is of no use."""
    order, size = a.shape[-1], block_size(a)
    width = max(NARROWEST_PANEL, ceil_div(order, MOST_PANELS * size) * size)
    panels: list[Number] = []
    for start in range(0, order, width):
        height = order - start
        panel = _factor_panel(_cut(a, range(height), range(min(width, height))))
        panels.append(
            each_part(panel, functools.partial(Tensor.pad_axis, axis=1, before=start, after=0))
        )
        if rest := range(width, height):
            below = _cut(panel, rest, range(width))
            a = _less_product(_cut(a, rest, rest), below, conjugate_of(below))
    return part_by_part(lambda *each: concatenate(each, 2), *panels)


def _factor_panel(a: Number) -> Number:
    size = block_size(a)

    def step(number: Tensor, factor: Number) -> Number:
        finished = conjugate_of(_block(factor, 1, size, number))
        column = _less_product(_block(a, 2, size, number), factor, finished)
        corner = _factor_block(_block(column, 1, size, number))
        below = _solve_block(conjugate_of(corner), column)
        place, batch = iota(column.shape, 1) - number * size, column.shape[0]
        shape = (batch, column.shape[1] // size, size, size)
        corner = each_part(corner, lambda x: x.broadcast(shape, [0, 2, 3]).reshape(*column.shape))
        corner = choose(place >= 0, corner, _zeros_like(corner))
        return _with_block(factor, 2, number, choose(place >= size, below, corner))

    return _steps(a.shape[2] // size, step, _zeros_like(a))


def _factor_block(a: Number) -> Number:
    order = a.shape[-1]
    if isinstance(a, Tensor):
        return Tensor(Node(Cholesky(order**2, order), [a.node], a.dtype, a.size), a.shape)
    rows, columns = iota(a.shape, 1), iota(a.shape, 2)

    def step(number: Tensor, rest: Number) -> Number:
        column = _block(rest, 2, 1, number)
        pivot = parts([_block(column, 1, 1, number)])[0]
        root = apply("sqrt", where(pivot > 0, pivot, math.nan))
        column = each_part(column, lambda part: part / root)
        outer = _arithmetic("multiply", column, transposed(column, conjugate=True))
        later = choose(columns > number, _arithmetic("subtract", rest, outer), rest)
        return choose(columns.eq(number), column, later)

    return choose(rows >= columns, _steps(order, step, a), _zeros_like(a))


# Solving


def solve(a: Number, b: Number, left: bool, lower: bool, unit_diagonal: bool) -> Number:
    """x with a @ x = b, or x @ a = b."""
    if 0 in b.shape:
        return b
    matrices, sides = _as_batch(a), _as_batch(b)
    if left:
        sides = transposed(sides)
    else:
        matrices, lower = transposed(matrices), not lower
    if unit_diagonal:
        is_other = iota(matrices.shape, 1).ne(iota(matrices.shape, 2))
        real, *imaginary = parts([matrices])
        units = [where(is_other, real, 1), *(where(is_other, x, 0) for x in imaginary)]
        (matrices,) = from_parts(units, [matrices.dtype])

    def turned(x: Number, axes: Sequence[int]) -> Number:
        return x if lower else each_part(x, lambda part: part.reverse(axes))

    x = turned(_solve_lower(turned(matrices, [1, 2]), turned(sides, [2])), [2])
    return _as_given(transposed(x) if left else x, b)


def _solve_lower(a: Number, sides: Number) -> Number:
    """Each row of `sides` is a right-hand side."""
    order, size = a.shape[-1], block_size(a)
    if order <= size:
        return _solve_block(a, sides)
    a, padded = in_whole_blocks(a), each_part(sides, lambda x: x.pad_axis(2, 0, -order % size))

    def step(number: Tensor, x: Number) -> Number:
        rows = _block(a, 1, size, number)
        # What lies on and above the diagonal might turn those zeros into NaN.
        earlier = choose(iota(rows.shape, 2) < number * size, rows, _zeros_like(rows))
        rest = _less_product(_block(padded, 2, size, number), x, earlier)
        return _with_block(x, 2, number, _solve_block(_block(rows, 2, size, number), rest))

    x = _steps(a.shape[-1] // size, step, _zeros_like(padded))
    return _cut(x, slice(x.shape[1]), range(order))


def _solve_block(a: Number, sides: Number) -> Number:
    _, count, order = sides.shape
    if isinstance(a, Tensor) and isinstance(sides, Tensor):
        op = Solve(int(order), count)  # The order sets the size of a table in local memory.
        return Tensor(Node(op, [sides.node, a.node], a.dtype, sides.size), sides.shape)

    def step(number: Tensor, x: Number) -> Number:
        column, places = transposed(_block(a, 2, 1, number)), iota(x.shape, 2)
        found = _arithmetic("divide", _block(x, 2, 1, number), _block(column, 2, 1, number))
        reduced = _arithmetic("subtract", x, _arithmetic("multiply", column, found))
        return choose(places.eq(number), found, choose(places > number, reduced, x))

    return _steps(order, step, sides)
