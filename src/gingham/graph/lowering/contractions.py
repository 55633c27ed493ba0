"""Matrix products and convolutions, as one contraction over views.

A convolution is a product whose left operand is a view of the image's patches. Kernels read through
views, so the patches are never stored. Where the image is spaced out with zeros, as in a strided
convolution's gradient, each **phase** of the result is a smaller convolution of its own, which
multiplies none of them.
"""

import itertools
import math
from collections.abc import Sequence

from gingham.base.dtypes import BOOL, I32, DType, is_float, widened
from gingham.base.target import ceil_div
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.lowering.windows import Window, slide
from gingham.graph.nodes import Contract, Node, may_stay_narrow
from gingham.graph.tensor import Tensor, full, stack


def contract(left: Tensor, right: Tensor, dtype: DType, allows_tf32: bool = False) -> Tensor:
    """From [batch, rows, k] and [batch, columns, k] to [batch, rows, columns]."""
    (batch, rows, length), columns = left.shape, right.shape[1]
    shape = (batch, rows, columns)
    if not left.size or not right.size:
        return full(shape, 0, dtype)
    wide = I32 if dtype == BOOL else widened(dtype)
    if is_float(left.dtype) and left.dtype.itemsize > wide.itemsize:
        wide = left.dtype
    # If nothing is reused, tiles would not help. Depthwise convolutions come that way.
    is_thin = 1 in (rows, columns, length)
    if is_thin or not (left.dtype == right.dtype and may_stay_narrow(left.dtype, wide)):
        left, right = left.astype(wide), right.astype(wide)
    if is_thin:
        products = left.reshape(batch, rows, 1, length) * right.reshape(batch, 1, columns, length)
        return reduce_with("add", products, [3]).astype(dtype)
    op = Contract(length, batch, rows, columns, allows_tf32=allows_tf32)
    return Tensor(Node(op, [left.node, right.node], wide, math.prod(shape)), shape).astype(dtype)


def dot_general(
    left: Tensor,
    right: Tensor,
    batch: tuple[Sequence[int], Sequence[int]],
    summed: tuple[Sequence[int], Sequence[int]],
    dtype: DType,
    allows_tf32: bool = False,
) -> Tensor:
    matrices, shape = [], left.extents(batch[0])
    for x, batch_axes, summed_axes in zip((left, right), batch, summed, strict=True):
        free = x.other_axes(*batch_axes, *summed_axes)
        matrices.append(_grouped(x, batch_axes, free, summed_axes))
        shape += x.extents(free)
    return contract(matrices[0], matrices[1], dtype, allows_tf32).reshape(*shape)


def _grouped(x: Tensor, *groups: Sequence[int]) -> Tensor:
    """One axis for each group of axes."""
    ordered = x.transpose(*itertools.chain(*groups))
    return ordered.reshape(*(math.prod(x.extents(group)) for group in groups))


def convolve(
    x: Tensor,
    kernel: Tensor,
    windows: Sequence[Window],
    feature_groups: int,
    batch_groups: int,
    dtype: DType,
    features_outermost: bool = False,
    batch_innermost: bool = False,
    allows_tf32: bool = False,
) -> Tensor:
    """From [batch, *space, features] and [*taps, features, filters] to [batch, *space, filters].

    The flags say how `x` lies in memory, which the terms and the rows then follow. A weight gradient
    has both: its "features" are the examples, and its "batch" is the channels.
    """
    batch, *space, features = x.shape
    groups, filters = feature_groups * batch_groups, kernel.shape[-1]
    positions = tuple(map(Window.count, windows, space))
    shape = (batch // batch_groups, *positions, filters)
    if 0 in shape or not x.size or not kernel.size:
        return full(shape, 0, dtype)
    depthwise = filters == groups > 1
    rest = feature_groups, batch_groups, dtype, features_outermost, batch_innermost, allows_tf32
    for axis, window in enumerate(windows):
        if window.input_spacing > 1 and window.stride == window.spacing == 1 and not depthwise:
            phases = []
            for taps, dense in _phases(window, space[axis]):
                changed = [*windows[:axis], dense, *windows[axis + 1 :]]
                subset = kernel.slice_axis(axis, taps)
                phases.append(convolve(x, subset, changed, *rest))
            woven = stack(phases).move_axis(-1, axis + 2)
            length = woven.shape[axis + 1] * window.input_spacing
            woven = woven.reshape(*shape[: axis + 1], length, *shape[axis + 2 :])
            return woven.slice_axis(axis + 1, slice(positions[axis]))

    rank = len(space)
    grouped = x.reshape(batch_groups, shape[0], *space, feature_groups, features // feature_groups)
    patches = slide(grouped, 0, [Window(), Window(), *windows, Window(), Window()])
    taps_at = list(range(grouped.rank, 2 * grouped.rank))
    summed = [rank + 3, *taps_at] if features_outermost else [*taps_at, rank + 3]
    rows = [*range(2, rank + 2), 1] if batch_innermost else range(1, rank + 2)
    left = _grouped(patches, [0, rank + 2], rows, summed)

    weights = kernel.reshape(*kernel.shape[:-1], groups, filters // groups)
    summed = [rank, *range(rank)] if features_outermost else [*range(rank), rank]
    right = _grouped(weights, [rank + 1], [rank + 2], summed)
    if depthwise:
        # Groups go last, as in the result, so that neighbouring items read neighbouring channels.
        wide = widened(dtype)
        products = left.transpose(1, 0, 2).astype(wide) * right.transpose(1, 0, 2).astype(wide)
        sums = reduce_with("add", products, [2]).astype(dtype)
    else:
        sums = contract(left, right, dtype, allows_tf32).transpose(1, 0, 2)
    if batch_innermost:
        return sums.reshape(*positions, shape[0], filters).move_axis(rank, 0)
    return sums.reshape(*shape)


def _phases(window: Window, extent: int) -> list[tuple[range, Window]]:
    """Splits a window over spaced-out input into dense ones, one for each phase of the output.

    The gradient of a strided convolution would otherwise spend most of its time on zeros.
    """
    step = window.input_spacing
    count = ceil_div(window.count(extent), step)
    phases = []
    for phase in range(step):
        taps = range((window.before - phase) % step, window.size, step)
        before = (window.before - phase - taps.start) // step
        phases.append((taps, Window(len(taps), 1, before, count + len(taps) - 1 - extent - before)))
    return phases
