"""Torchvision's `roi_align`.

A region's cell is the mean of a grid of bilinear samples. That is a weighted sum of pixels, and so a gather.
Its gradient is a scatter with the same weights.
"""

from typing import Any, NamedTuple

from gingham.base.dtypes import I32, I64
from gingham.base.target import LARGEST_32_BIT
from gingham.frontends.pytorch.rules.indexing import put_rows, take_rows
from gingham.frontends.pytorch.rules.pointwise import clamp
from gingham.frontends.pytorch.rules.table import AtenOp, rule, wide
from gingham.graph.lowering.reductions import monoid, total
from gingham.graph.tensor import Shape, Tensor, apply, full, iota, where


class _Sampling(NamedTuple):
    scale: float
    height: int
    width: int
    samples: int
    """Along each axis of a cell. With none, it has one for each pixel."""
    is_aligned: bool
    most: int
    """Samples along an axis, in the largest cell."""

    def along(self, regions: Tensor, axis: int, extent: int) -> tuple[Tensor, Tensor]:
        """The pixels and their weights, as [region, cell, sample, neighbour]."""
        shape = regions.shape[0], (self.height, self.width)[axis], self.most, 2
        start, end = (
            _column(regions, n - axis).broadcast(shape, [0]) * self.scale - 0.5 * self.is_aligned
            for n in (2, 4)
        )
        step = clamp(end - start, None if self.is_aligned else 1, None) / shape[1]
        count = full(shape, self.samples, step.dtype) if self.samples > 0 else apply("ceil", step)
        cell, nth, neighbour = (iota(shape, n).astype(step.dtype) for n in (1, 2, 3))
        place = start + cell * step + (nth + 0.5) * step / count
        is_inside = (place >= -1) & (place <= extent) & (nth < count)
        place = clamp(where(is_inside, place, 0), 0, extent - 1)
        beyond = place - (low := apply("floor", place))
        weights = where(is_inside, where(neighbour.eq(0), 1 - beyond, beyond) / count, 0)
        return clamp(low + neighbour, None, extent - 1), weights

    def taps(self, regions: Tensor, image: Shape) -> tuple[Tensor, Tensor]:
        """The rows of an image with its channels last, and their weights, as [region, *cells, tap]."""
        (batch, _, height, width), regions = image, wide(regions)
        shape = regions.shape[0], self.height, self.width, self.most, 2, self.most, 2
        (ys, down), (xs, across) = (
            [x.broadcast(shape, axes) for x in self.along(regions, axis, image[2 + axis])]
            for axis, axes in enumerate([(0, 1, 3, 4), (0, 2, 5, 6)])
        )
        dtype = I32 if batch * height * width < LARGEST_32_BIT else I64
        owner = clamp(_column(regions, 0).astype(dtype), 0, batch - 1).broadcast(shape, [0])
        rows = (owner * height + ys.astype(dtype)) * width + xs.astype(dtype)
        flat = *shape[:3], 4 * self.most * self.most
        return rows.reshape(*flat), (down * across).reshape(*flat, 1)


def _column(regions: Tensor, number: int) -> Tensor:
    return regions.slice_axis(1, slice(number, number + 1)).reshape(regions.shape[0])


@rule()
def roi_align(op: AtenOp, x: Tensor, regions: Tensor, *sampling: Any) -> Tensor:
    rows, weights = _Sampling(*sampling).taps(regions, x.shape)
    values = wide(take_rows(x.move_axis(1, -1).reshape(x.size // x.shape[1], x.shape[1]), rows))
    sums = total(where(weights.eq(0), 0, values * weights.astype(values.dtype)), [3])
    return sums.reshape(*rows.shape[:3], x.shape[1]).move_axis(-1, 1)


@rule()
def roi_align_backward(op: AtenOp, g: Tensor, regions: Tensor, _: Shape, *sampling: Any) -> Tensor:
    (batch, channels, height, width), g = op.shape, wide(g).move_axis(1, -1)
    rows, weights = _Sampling(*sampling).taps(regions, op.shape)
    shares = g.reshape(*g.shape[:3], 1, channels) * weights.astype(g.dtype)
    zeros = full((batch * height * width, channels), 0, g.dtype)
    sums = put_rows(zeros, rows, shares, monoid("add"))
    return sums.reshape(batch, height, width, channels).move_axis(-1, 1)
