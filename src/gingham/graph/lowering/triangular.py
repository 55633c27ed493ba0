"""Cholesky factorisation and triangular solves: a loop over rows, each step parallel in the rest."""

import math
from collections.abc import Callable

from gingham.base.dtypes import I32
from gingham.graph.lowering import complex
from gingham.graph.lowering.complex import Complex, Number, from_parts, parts
from gingham.graph.lowering.control import repeat
from gingham.graph.lowering.indexing import dynamic_slice
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.tensor import Tensor, apply, iota, scalar, where


def _each(x: Number, function: Callable[[Tensor], Tensor]) -> Number:
    return x.map(function) if isinstance(x, Complex) else function(x)


def _arithmetic(name: str, a: Number, b: Number) -> Number:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return apply(name, a, b)
    return {"subtract": Complex.__sub__, **complex.FUNCTIONS}[name](Complex.of(a), Complex.of(b))


def _choose(condition: Tensor, a: Number, b: Number) -> Number:
    chosen = [where(condition, x, y) for x, y in zip(parts([a]), parts([b]), strict=True)]
    return from_parts(chosen, [a.dtype])[0]


def transposed(x: Number, conjugate: bool = False) -> Number:
    x = x.conjugate() if conjugate and isinstance(x, Complex) else x
    return _each(x, lambda part: part.move_axis(-1, -2))


def _line(x: Number, axis: int, number: Tensor) -> Number:
    """One row or one column, with its axis kept."""
    shape, starts = list(x.shape), [scalar(0, I32)] * len(x.shape)
    shape[axis], starts[axis] = 1, number
    return _each(x, lambda part: dynamic_slice(part, starts, tuple(shape)))


def _eliminate(count: int, step: Callable[[Tensor, Number], Number], x: Number) -> Number:
    def body(number: Tensor, *state: Tensor) -> list[Tensor]:
        return parts([step(number, from_parts(state, [x.dtype])[0])])

    return from_parts(repeat(count, body, parts([x])), [x.dtype])[0] if 0 not in x.shape else x


def cholesky(a: Number, lower: bool) -> Number:
    """A matrix that is not positive definite gives NaN."""
    a = a if lower else transposed(a, conjugate=True)
    rows, columns = iota(a.shape, -2), iota(a.shape, -1)

    def step(number: Tensor, rest: Number) -> Number:
        column = _line(rest, -1, number)
        pivot = parts([_line(column, -2, number)])[0]
        root = apply("sqrt", where(pivot > 0, pivot, math.nan))
        column = _each(column, lambda part: part / root)
        outer = _arithmetic("multiply", column, transposed(column, conjugate=True))
        later = _choose(columns > number, _arithmetic("subtract", rest, outer), rest)
        return _choose(columns.eq(number), column, later)

    factor = _eliminate(a.shape[-1], step, a)
    diagonal = where(rows.eq(columns), parts([factor])[0], 0)
    failed = reduce_with("or", diagonal.ne(diagonal), [diagonal.rank - 2, diagonal.rank - 1])
    failed = failed.reshape(*failed.shape, 1, 1)
    factor = _each(factor, lambda x: where(failed, math.nan, where(rows >= columns, x, 0)))
    return factor if lower else transposed(factor, conjugate=True)


def solve(a: Number, b: Number, left: bool, lower: bool, unit_diagonal: bool) -> Number:
    """x with a @ x = b, or x @ a = b."""
    if not left:
        return transposed(solve(transposed(a), transposed(b), True, not lower, unit_diagonal))
    rows, count = iota(b.shape, -2), a.shape[-1]

    def step(trip: Tensor, x: Number) -> Number:
        number = trip if lower else count - 1 - trip
        column, row = _line(a, -1, number), _line(x, -2, number)
        if not unit_diagonal:
            row = _arithmetic("divide", row, _line(column, -2, number))
        reduced = _arithmetic("subtract", x, _arithmetic("multiply", column, row))
        pending = rows > number if lower else rows < number
        return _choose(rows.eq(number), row, _choose(pending, reduced, x))

    return _eliminate(count, step, b)
