"""Sliding windows: pooling and its gradient.

A view lays each window's taps along new axes, so that pooling is an ordinary reduction and needs no
kernel of its own. Padding holds the reduction's identity.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gingham.base.dtypes import is_float, widened
from gingham.base.target import ceil_div
from gingham.graph.index import flatten
from gingham.graph.lowering.reductions import (
    identity,
    monoid,
    reduce,
    running_totals,
    separated,
    trace_combiner,
    with_initial,
)  # fmt: skip
from gingham.graph.tensor import (
    Function,
    Shape,
    Tensor,
    coordinates,
    from_index,
    full,
    scalar,
    where,
)


class Window(NamedTuple):
    """How a window moves along one axis."""

    size: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    spacing: int = 1
    """Between the window's taps."""
    input_spacing: int = 1

    def count(self, extent: int) -> int:
        padded = self.before + max((extent - 1) * self.input_spacing + 1, 0) + self.after
        return max((padded - (self.size - 1) * self.spacing - 1) // self.stride + 1, 0)


def slide(x: Tensor, fill: Tensor | float, windows: Sequence[Window]) -> Tensor:
    """A view with the windows' positions as its first axes and their taps as its last."""
    padded = x.pad(fill, [(w.before, w.after, w.input_spacing - 1) for w in windows])
    shape = (*map(Window.count, windows, x.shape), *(w.size for w in windows))
    at = coordinates(shape)
    source = [at[a] * w.stride + at[x.rank + a] * w.spacing for a, w in enumerate(windows)]
    return padded.read_at(shape, source)


def reduce_window(
    operands: Sequence[Tensor],
    initial: Sequence[Tensor],
    windows: Sequence[Window],
    function: Function,
) -> list[Tensor]:
    x, dtypes = operands[0], [y.dtype for y in operands]
    if len(operands) > 1 and (functions := separated(function, dtypes)):
        singles = zip(operands, initial, functions, strict=True)
        return [reduce_window([y], [start], windows, alone)[0] for y, start, alone in singles]
    name = trace_combiner(function, dtypes).monoid
    fills = initial
    if name:
        # Narrow floats accumulate in float32.
        wide = widened(x.dtype) if is_float(x.dtype) else x.dtype
        operands = [x.astype(wide)]
        fills = [scalar(identity(name, wide), wide)]
        function = monoid(name)
    totals = _as_running_totals(operands, fills, windows, function)
    if totals is None:
        views = [slide(y, fill, windows) for y, fill in zip(operands, fills, strict=True)]
        totals = reduce(views, fills, range(x.rank, 2 * x.rank), function)
    return [with_initial(name, totals[0].astype(x.dtype), initial[0])] if name else totals


def _as_running_totals(
    operands: Sequence[Tensor],
    fills: Sequence[Tensor],
    windows: Sequence[Window],
    function: Function,
) -> list[Tensor] | None:
    """JAX spells cumsum and its kin as a window as long as the axis, which is quadratic."""
    moving = [axis for axis, window in enumerate(windows) if window != Window()]
    if len(moving) != 1 or not operands[0].size:
        return None
    (axis,) = moving
    length = operands[0].shape[axis]
    if windows[axis] not in (Window(length, before=length - 1), Window(length, after=length - 1)):
        return None
    flipped = [axis] if windows[axis].after else []
    scanned = running_totals(
        [x.reverse(flipped).move_axis(axis, -1) for x in operands], fills, function
    )
    return [x.move_axis(-1, axis).reverse(flipped) for x in scanned]


def select_and_scatter(
    x: Tensor,
    source: Tensor,
    initial: Tensor,
    windows: Sequence[Window],
    select: Function,
    scatter: Function,
) -> Tensor:
    """Each window picks a tap. Each element then collects from the windows that picked it."""
    name = trace_combiner(scatter, [source.dtype]).monoid
    nothing = initial if name is None else scalar(identity(name, source.dtype), source.dtype)
    if not source.size:
        return initial.broadcast(x.shape)
    winners, cover = _winning_taps(x, windows, select), Cover(x.shape, windows)
    shares = where(cover.read(winners, -1).eq(cover.taps), cover.read(source, nothing), nothing)
    return reduce([shares], [initial], range(x.rank), scatter)[0]


class Cover:
    """The windows that may cover each element. Its first axes count them, and its last are the elements'.

    An element at padded position p is tap p % stride + back * stride of window p // stride - back.
    A tap may lie beyond its window.
    """

    def __init__(self, shape: Shape, windows: Sequence[Window]) -> None:
        reaches = [ceil_div(w.size, w.stride) for w in windows]
        self.shape = (*reaches, *shape)  # Neighbouring elements then count as neighbours in memory.
        self._windows, self._covering, self.places = windows, [], []
        """`places` has the tap along each axis."""
        at = coordinates(self.shape)
        for axis, w in enumerate(windows):
            latest, phase = divmod(at[len(shape) + axis] + w.before, w.stride)
            self._covering.append(latest - at[axis])
            self.places.append(phase + at[axis] * w.stride)

    @property
    def taps(self) -> Tensor:
        return from_index(self.shape, flatten(self.places, _tap_space(self._windows)))

    def read(self, per_window: Tensor, fill: Tensor | float) -> Tensor:
        pairs = zip(self._covering, per_window.shape, strict=True)
        margins = [(-x.low, x.high + 1 - extent, 0) for x, extent in pairs]
        padded = per_window.pad(fill, margins)
        return padded.read_at(self.shape, [x - x.low for x in self._covering])


def _tap_space(windows: Sequence[Window]) -> list[int]:
    """Taps are numbered in whole strides, so that one beyond a window has a number of its own."""
    return [ceil_div(w.size, w.stride) * w.stride for w in windows]


def _winning_taps(x: Tensor, windows: Sequence[Window], select: Function) -> Tensor:
    values = slide(x, 0, windows)
    taps = from_index(
        values.shape, flatten(coordinates(values.shape)[x.rank :], _tap_space(windows))
    )
    if any(w.before > 0 or w.after > 0 for w in windows):
        taps = where(slide(full(x.shape, 1, taps.dtype), 0, windows).eq(1), taps, -1)

    def better(best: Tensor, best_tap: Tensor, value: Tensor, tap: Tensor) -> list[Tensor]:
        keep = (tap < 0) | ((best_tap >= 0) & select(best, value)[0])
        return [where(keep, best, value), where(keep, best_tap, tap)]

    start = [scalar(0, x.dtype), scalar(-1, taps.dtype)]
    return reduce([values, taps], start, range(x.rank, 2 * x.rank), better, ordered=True)[1]
