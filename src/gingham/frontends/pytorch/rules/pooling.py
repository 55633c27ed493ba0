"""Pooling, with the channels last, as convolutions have them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from gingham.base.dtypes import I32
from gingham.frontends.pytorch.rules.table import AtenOp, per_axis, rule, wide
from gingham.graph.index import flatten
from gingham.graph.lowering.reductions import identity, reduce, reduce_with
from gingham.graph.lowering.windows import Cover, Window, slide
from gingham.graph.sizes import surely_less
from gingham.graph.tensor import (
    Shape,
    Tensor,
    apply,
    coordinates,
    from_index,
    iota,
    scalar,
    where,
)


def channels_last(x: Tensor, rank: int) -> Tensor:
    """An image of this rank, with or without a batch, as [batch, *space, channels]."""
    return x.reshape(math.prod(x.shape[: -rank - 1]), *x.shape[-rank - 1 :]).move_axis(1, -1)


def _windows(
    space: Shape,
    counts: Shape,
    sizes: list[int],
    strides: list[int],
    padding: list[int],
    dilations: Sequence[int] = (1,),
) -> list[Window]:
    """The last window may hang over the padding, and so it is placed by the result's size."""
    columns = (per_axis(x, len(space)) for x in (sizes, strides or sizes, padding, dilations))
    inner = (
        Window(k, s, p, (count - 1) * s + (k - 1) * d + 1 - extent - p, d)
        for k, s, p, d, extent, count in zip(*columns, space, counts, strict=True)
    )
    return [Window(), *inner, Window()]


def _positions(shape: Shape, rank: int) -> Tensor:
    """Torch's index of each element within its channel. The shape ends in [*space, channels]."""
    return from_index(shape, flatten(coordinates(shape)[-rank - 1 : -1], shape[-rank - 1 : -1]))


def _max_pool(rank: int, op: AtenOp, x: Tensor, *window: Any) -> list[Tensor]:
    x = channels_last(wide(x), rank)
    windows = _windows(x.shape[1:-1], op.shape[-rank:], *window[:4])
    lowest, taps = identity("maximum", x.dtype), range(x.rank, 2 * x.rank)

    def better(best: Tensor, place: Tensor, value: Tensor, other: Tensor) -> list[Tensor]:
        wins = (other >= 0) & ((place < 0) | (value > best) | value.ne(value))
        return [where(wins, value, best), where(wins, other, place)]

    candidates = [slide(x, lowest, windows), slide(_positions(x.shape, rank), -1, windows)]
    start = [scalar(lowest, x.dtype), scalar(-1, I32)]
    return [y.move_axis(-1, 1) for y in reduce(candidates, start, taps, better, ordered=True)]


def _max_pool_backward(rank: int, _: AtenOp, g: Tensor, x: Tensor, *rest: Any) -> Tensor:
    g, x, winners = (channels_last(y, rank) for y in (wide(g), x, rest[-1].astype(I32)))
    windows = _windows(x.shape[1:-1], g.shape[1:-1], *rest[:4])
    cover = Cover(x.shape, [Window((w.size - 1) * w.spacing + 1, *w[1:4]) for w in windows])
    shares = where(cover.read(winners, -1).eq(_positions(cover.shape, rank)), cover.read(g, 0), 0)
    return reduce_with("add", shares, range(x.rank)).move_axis(-1, 1)


def _divisors(
    like: Tensor, space: Shape, windows: Sequence[Window], counts_padding: bool, given: int | None
) -> Any:
    """How many elements each window averages."""
    if given is not None:
        return given
    count: Any = 1
    for axis, (extent, w) in enumerate(zip(space, windows[1:-1], strict=True)):
        margin = w.before * counts_padding
        if w.before <= margin and w.after <= margin:
            count *= w.size
        else:
            shape = (w.count(extent), *[1] * (len(space) - axis))
            starts = iota(shape, 0) * w.stride - w.before
            ends = apply("minimum", starts + w.size, extent + margin)
            count = (ends - apply("maximum", starts, -margin)).astype(like.dtype) * count
    return count


def _avg_pool(rank: int, op: AtenOp, x: Tensor, *rest: Any) -> Tensor:
    x = channels_last(wide(x), rank)
    windows = _windows(x.shape[1:-1], op.shape[-rank:], *rest[:3])
    sums = reduce_with("add", slide(x, 0, windows), range(x.rank, 2 * x.rank))
    mean: Tensor = sums / _divisors(x, x.shape[1:-1], windows, *rest[4:])
    return mean.move_axis(-1, 1)


def _avg_pool_backward(rank: int, _: AtenOp, g: Tensor, x: Tensor, *rest: Any) -> Tensor:
    g, x = channels_last(wide(g), rank), channels_last(x, rank)
    windows = _windows(x.shape[1:-1], g.shape[1:-1], *rest[:3])
    cover = Cover(x.shape, windows)
    shares = cover.read(g / _divisors(g, x.shape[1:-1], windows, *rest[4:]), 0)
    for tap, window in zip(cover.places, windows, strict=True):
        if not surely_less(tap.high, window.size):
            shares = where(from_index(cover.shape, tap) < window.size, shares, 0)
    return reduce_with("add", shares, range(x.rank)).move_axis(-1, 1)


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_avg_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(functools.partial(_avg_pool_backward, _rank))
