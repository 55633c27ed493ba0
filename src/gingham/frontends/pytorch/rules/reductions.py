"""Reductions, running totals, softmax and sorting."""

import math
from collections.abc import Sequence
from typing import Any

from gingham.base.dtypes import BOOL, I32, is_float
from gingham.frontends.pytorch.rules.table import (
    AtenOp,
    at_least_1d,
    axes_of,
    cast,
    linear_rule,
    rule,
    wide,
)
from gingham.graph.lowering import reductions, sorting
from gingham.graph.lowering.indexing import take_along
from gingham.graph.lowering.numerics import total_order_key
from gingham.graph.lowering.reductions import average, identity, monoid, running_totals, total
from gingham.graph.lowering.special import exp, log, sqrt
from gingham.graph.tensor import Function, Tensor, apply, full, iota, scalar, where

Dims = int | Sequence[int] | None


def _dims(rest: Sequence[Any]) -> Dims:
    """An overload without axes has its dtype in their place."""
    return rest[0] if len(rest) > 1 else None


@linear_rule("sum")
def sum_(op: AtenOp, x: Tensor, *rest: Any) -> Tensor:
    return total(wide(cast(x, op.dtype)), axes_of(x, _dims(rest)))


@linear_rule()
def mean(op: AtenOp, x: Tensor, *rest: Any) -> Tensor:
    return average(wide(cast(x, op.dtype)), axes_of(x, _dims(rest)))


@rule()
def nansum(op: AtenOp, x: Tensor, *rest: Any) -> Tensor:
    return sum_(op, where(x.ne(x), 0, x), *rest)


@rule()
def prod(op: AtenOp, x: Tensor, *rest: Any) -> Tensor:
    return total(wide(cast(x, op.dtype)), axes_of(x, _dims(rest)), "multiply")


@rule("amax max")
def amax(_: AtenOp, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return total(wide(x), axes_of(x, dims), "maximum")


@rule("amin min")
def amin(_: AtenOp, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return total(wide(x), axes_of(x, dims), "minimum")


@rule()
def aminmax(op: AtenOp, x: Tensor, dim: Dims, keep: bool) -> list[Tensor]:
    return [amin(op, x, dim), amax(op, x, dim)]


@rule("any")
def any_(_: AtenOp, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return total(x.astype(BOOL), [] if dims == [] else axes_of(x, dims), "or")


@rule("all")
def all_(_: AtenOp, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return total(x.astype(BOOL), [] if dims == [] else axes_of(x, dims), "and")


@rule()
def count_nonzero(op: AtenOp, x: Tensor, dims: Dims) -> Tensor:
    return total(x.astype(BOOL).astype(I32), axes_of(x, dims))


def _along(x: Tensor, dim: int | None) -> Tensor:
    """With that axis last. Without one, it is flattened."""
    return x.reshape(x.size) if dim is None or not x.rank else x.move_axis(dim, -1)


def _reversed(x: Tensor) -> Tensor:
    """Orders the other way round, and keeps a NaN."""
    return -x if is_float(x.dtype) else ~x


@rule()
def argmax(_: AtenOp, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    return reductions.argmax(_along(wide(x), dim))


@rule()
def argmin(op: AtenOp, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    return argmax(op, _reversed(wide(x)), dim, keep)


@rule("max.dim")
def max_along(op: AtenOp, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    return [amax(op, x, dim), argmax(op, x, dim, keep)]


@rule("min.dim")
def min_along(op: AtenOp, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    return [amin(op, x, dim), argmin(op, x, dim, keep)]


@rule("var_mean.correction")
def var_mean(
    _: AtenOp, x: Tensor, dims: Dims, correction: float | None, keep: bool
) -> list[Tensor]:
    x, axes = wide(x), axes_of(x, dims)
    centred = x - (middle := average(x, axes))
    count = scalar(math.prod(x.extents(axes)), x.dtype) - (1 if correction is None else correction)
    return [total(centred * centred, axes) / apply("maximum", count, 0), middle]


@rule("std_mean.correction")
def std_mean(op: AtenOp, *arguments: Any) -> list[Tensor]:
    variance, middle = var_mean(op, *arguments)
    return [sqrt(variance), middle]


rule("var.correction")(lambda *arguments: var_mean(*arguments)[0])
rule("std.correction")(lambda *arguments: std_mean(*arguments)[0])


@rule("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def vector_norm(
    op: AtenOp, x: Tensor, order: float | None, dims: Dims = None, *rest: Any
) -> Tensor:
    size, axes = abs(wide(x.astype(op.dtype))), axes_of(x, dims)
    if order is None or order == 2:
        return sqrt(total(size * size, axes))
    if order == 0:
        return total(size.ne(0).astype(size.dtype), axes)
    if math.isinf(order):
        return total(size, axes, "maximum" if order > 0 else "minimum")
    return apply("power", total(apply("power", size, order), axes), 1 / order)


@rule("each_norm norm.Scalar norm.ScalarOpt_dtype")
def whole_norm(op: AtenOp, x: Tensor, order: float | None, dtype: object = None) -> Tensor:
    return vector_norm(op, x, order)


@rule()
def logsumexp(op: AtenOp, x: Tensor, dims: Dims, keep: bool) -> Tensor:
    x, axes = wide(x.astype(op.dtype)), axes_of(x, dims)
    peak = total(x, axes, "maximum")
    peak = where(abs(peak).eq(math.inf), 0, peak)
    return log(total(exp(x - peak), axes)) + peak


# Softmax


def shifted(x: Tensor, axes: Sequence[int], is_safe: bool = False) -> Tensor:
    """Its greatest is 0. If it `is_safe`, a row that is wholly masked stays at minus infinity."""
    peak = total(x, axes, "maximum")
    return x - (where(peak.eq(-math.inf), 0, peak) if is_safe else peak)


def softmax(x: Tensor, axes: Sequence[int], is_safe: bool = False) -> Tensor:
    weights = exp(shifted(x, axes, is_safe))
    whole = total(weights, axes)
    return weights / (where(whole.eq(0), 1, whole) if is_safe else whole)


rule("_softmax")(lambda _, x, dim, widens: softmax(wide(x), axes_of(x, dim)))
rule("_safe_softmax")(
    lambda op, x, dim, dtype: softmax(wide(x.astype(op.dtype)), axes_of(x, dim), is_safe=True)
)


@rule("_log_softmax")
def log_softmax(_: AtenOp, x: Tensor, dim: int, widens: bool) -> Tensor:
    below = shifted(wide(x), axes := axes_of(x, dim))
    return below - log(total(exp(below), axes))


@rule("_softmax_backward_data")
def softmax_backward(_: AtenOp, g: Tensor, y: Tensor, dim: int, dtype: object) -> Tensor:
    g, y = wide(g), wide(y)
    return y * (g - total(g * y, axes_of(y, dim)))


@rule("_log_softmax_backward_data")
def log_softmax_backward(_: AtenOp, g: Tensor, y: Tensor, dim: int, dtype: object) -> Tensor:
    return (g := wide(g)) - exp(wide(y)) * total(g, axes_of(y, dim))


# Running totals


def _scanned(
    operands: Sequence[Tensor], dim: int, starts: Sequence[float], function: Function
) -> list[Tensor]:
    lines = [_along(x, dim) for x in operands]
    identities = [scalar(start, x.dtype) for start, x in zip(starts, lines, strict=True)]
    return [x.move_axis(-1, dim) for x in running_totals(lines, identities, function)]


@linear_rule()
def cumsum(op: AtenOp, x: Tensor, dim: int, dtype: object) -> Tensor:
    return _scanned([wide(cast(x, op.dtype))], dim, [0], monoid("add"))[0]


@rule()
def cumprod(op: AtenOp, x: Tensor, dim: int, dtype: object) -> Tensor:
    return _scanned([wide(cast(x, op.dtype))], dim, [1], monoid("multiply"))[0]


@rule()
def logcumsumexp(_: AtenOp, x: Tensor, dim: int) -> Tensor:
    """Each total is relative to the greatest term so far, so that a large result is rounded only once."""

    def joined(a: Tensor, total_a: Tensor, b: Tensor, total_b: Tensor) -> list[Tensor]:
        peak = apply("maximum", a, b)
        share_a, share_b = (where(y.eq(peak), 1, exp(y - peak)) for y in (a, b))
        return [peak, total_a * share_a + total_b * share_b]

    x = wide(x)
    peaks, totals = _scanned([x, full(x.shape, 1, x.dtype)], dim, [-math.inf, 0], joined)
    return peaks + log(totals)


@rule()
def cummax(_: AtenOp, x: Tensor, dim: int) -> list[Tensor]:
    """Of equal values, or of NaNs, the last counts."""

    def later(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
        wins = (j >= 0) & ((b >= a) | b.ne(b))
        return [where(wins, b, a), where(wins, j, i)]

    x = at_least_1d(wide(x))
    return _scanned([x, iota(x.shape, dim)], dim, [identity("maximum", x.dtype), -1], later)


@rule()
def cummin(op: AtenOp, x: Tensor, dim: int) -> list[Tensor]:
    values, places = cummax(op, _reversed(wide(x)), dim)
    return [_reversed(values), places]


# Sorting


def _key(x: Tensor) -> Tensor:
    """The zeros are equal, and any NaN is the greatest."""
    return (
        total_order_key(where(x.ne(x), math.nan, where(x.eq(0), 0, x))) if is_float(x.dtype) else x
    )


def _sorted(x: Tensor, dim: int, descending: bool, count: int | None = None) -> list[Tensor]:
    def precedes(a: Tensor, b: Tensor, *_: Tensor) -> list[Tensor]:
        return [_key(b) < _key(a) if descending else _key(a) < _key(b)]

    lines = _along(wide(x), dim)
    return [
        y.move_axis(-1, dim) for y in sorting.sort([lines, iota(lines.shape, -1)], precedes, count)
    ]


rule("sort")(lambda _, x, dim, descending: _sorted(x, dim, descending))
rule("sort.stable")(lambda _, x, stable, dim, descending: _sorted(x, dim, descending))
rule("topk")(lambda _, x, count, dim, largest, is_sorted: _sorted(x, dim, largest, count))


@rule()
def kthvalue(_: AtenOp, x: Tensor, k: int, dim: int, keep: bool) -> list[Tensor]:
    return [y.slice_axis(dim, slice(k - 1, k)) for y in _sorted(x, dim, False, k)]


def _median(x: Tensor, dim: int | None, skips_nan: bool) -> list[Tensor]:
    """The lower of two. NaNs are sorted last, so the first of them follows the numbers."""
    lines = _along(x, dim)
    numbers = total(lines.eq(lines).astype(I32), [lines.rank - 1])
    middle = apply("maximum", numbers - 1, 0) >> 1
    place = middle if skips_nan else where(numbers < lines.shape[-1], numbers, middle)
    if not lines.size:
        return [scalar(math.nan if is_float(x.dtype) else identity("maximum", x.dtype), x.dtype)]
    return [take_along(y, place, -1) for y in _sorted(lines, -1, False)]


rule("median")(lambda _, x: _median(x, None, False)[0])
rule("nanmedian")(lambda _, x: _median(x, None, True)[0])
rule("median.dim")(lambda _, x, dim, keep: _median(x, dim, False))
rule("nanmedian.dim")(lambda _, x, dim, keep: _median(x, dim, True))
