"""Operators that map each axis of an image linearly: resizing, adaptive averages, and padding from edges.

Along one axis such an operator is a sparse matrix. Torch's CPU is asked for it, so every convention about
corners and scales is torch's own. The image of a ramp says about where each result reads. Images of combs,
whose teeth are too far apart to reach one result, give the weights. Each result is then a weighted sum of a few
taps, and the gradient uses the transposed matrix.

Where sizes are symbolic, the taps and their weights are arguments of the program, which the host makes anew.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from gingham.base.dtypes import F64, I32, Array, is_float
from gingham.base.errors import NotOnDeviceError
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.rules.pooling import channels_last
from gingham.frontends.pytorch.rules.table import AtenOp, rule, wide
from gingham.graph.lowering.indexing import take_along
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.nodes import Constant
from gingham.graph.tensor import Shape, Tensor, where

LARGEST_PROBE, LONGEST_WEIGHTED, LONGEST_COPIED = 1 << 25, 1 << 20, 1 << 24
WIDEST_FILTER = 6
"""In strides: a bicubic filter has 4, and one that is cut off at an edge leans inwards."""
AlongOne = Callable[[int, Shape, Sequence[Any]], tuple[Any, ...]]
"""From an axis, a size that is 2 along all others, and the arguments after the size, to all arguments."""


class _Axis(NamedTuple):
    """One axis of one operator."""

    name: str
    arguments: tuple[Any, ...]
    before: tuple[int, ...]
    """The image's extents, all others of which are 2. With 1, torch takes wrong short cuts."""
    axis: int
    dtype: torch.dtype
    is_transposed: bool

    @property
    def only_copies(self) -> bool:
        return "nearest" in self.name or "pad" in self.name

    def _image_of(self, lines: private.Tensor) -> Array:
        """For a channel each. Along the other axes the image is constant."""
        shape = [n if a == self.axis else 1 for a, n in enumerate(self.before)]
        given = lines.view(1, len(lines), *shape).expand(1, -1, *self.before).contiguous()
        images = private.overload_named(f"aten::{self.name}")(given, *self.arguments)[0]
        line = (slice(None) if a == self.axis else 0 for a in range(len(shape)))
        # A result that a scale puts beyond the image is 0 times whatever memory torch finds there.
        return np.from_dlpack(images[(slice(None), *line)].nan_to_num())

    @property
    def _period(self) -> int:
        """Pixels that are so far apart never reach one result."""
        scales = [1 / x for x in self.arguments if isinstance(x, float) and x > 0]
        stride = max([self.before[self.axis] / self.arguments[0][self.axis], *scales])
        return WIDEST_FILTER * math.ceil(stride) + 3

    def matrix(self) -> sparse.csr_array:
        """With a row for each result."""
        pixels = np.arange(extent := self.before[self.axis])
        lines = pixels[None]
        if not self.only_copies:
            period = min(self._period, extent)
            lines = np.r_[lines, pixels % period == np.arange(period)[:, None]]
        centres, *combs = self._image_of(torch.from_numpy(lines).to(self.dtype))
        weights = np.array(combs or [np.ones_like(centres)])
        residues, results = weights.nonzero()
        period = len(weights)
        laps = np.rint((centres[results] - residues) / period).astype(I32) * (period < extent)
        places = results, residues + period * laps
        return sparse.csr_array(
            (weights[residues, results], places[:: -1 if self.is_transposed else 1]),
            (len(centres), extent)[:: -1 if self.is_transposed else 1],
        )


def _taps(axis: _Axis) -> list[Array]:
    """Each result's sources and their weights, one tap after another."""
    matrix = axis.matrix()
    counts = np.diff(matrix.indptr)
    is_used = np.arange(max(counts.max(), 1)) < counts[:, None]
    taps, weights = np.zeros(is_used.shape, I32), np.zeros(is_used.shape, matrix.dtype)
    taps[is_used], weights[is_used] = matrix.indices, matrix.data
    return [np.ascontiguousarray(x.T) for x in (taps, weights)]


def _resampled(op: AtenOp, x: Tensor, own: _Axis, count: int) -> Tensor:
    axis, extent = own.axis + 1, own.before[own.axis]
    if extent > (LONGEST_COPIED if own.only_copies else LONGEST_WEIGHTED) or (
        not own.only_copies and WIDEST_FILTER * extent * extent > LARGEST_PROBE * count
    ):
        raise NotOnDeviceError("one of its axes is very long")
    if not (is_float(x.dtype) or own.only_copies):
        raise NotOnDeviceError("it interpolates integers")
    is_single = own.only_copies and not own.is_transposed
    tables = op.tabulated(_taps, own, count, may_widen=not is_single)
    shape = (tables[0].shape[0], *x.shape[:axis], count, *x.shape[axis + 1 :])
    taps, weights = (y.broadcast(shape, [0, axis + 1]) for y in tables)
    values = take_along(x.broadcast((shape[0], *x.shape)), taps, axis + 1)
    if not (
        is_single
        or (isinstance(tables[1].node.op, Constant) and (tables[1].node.values == 1).all())
    ):
        values = where(weights.eq(0), 0, values * weights.astype(x.dtype))
    return reduce_with("add", values, [0])


def _register(name: str, rank: int, along_one: AlongOne, skipped: int) -> None:
    """The gradient has so many arguments that the operator lacks, before those that they share."""

    def lower(is_transposed: bool, op: AtenOp, x: Tensor, *rest: Any) -> Tensor:
        x, counts = channels_last(wide(x), rank), op.shape[-rank:]
        dtype = torch.float64 if x.dtype == F64 else torch.float32
        for axis, count in enumerate(counts):
            ends = (x.shape[axis + 1], count)[:: -1 if is_transposed else 1]
            before, after = (tuple(n if a == axis else 2 for a in range(rank)) for n in ends)
            arguments = along_one(axis, after, rest[skipped * is_transposed :])
            x = _resampled(op, x, _Axis(name, arguments, before, axis, dtype, is_transposed), count)
        return x.move_axis(-1, 1)

    rule(name)(functools.partial(lower, False))
    rule(f"{name}_backward")(functools.partial(lower, True))


def _resizing(axis: int, size: Shape, rest: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments end in a scale for each axis. Before those may come `align_corners`."""
    *earlier, scales = *rest[: -len(size)], rest[-len(size) :]
    corners = [x for x in earlier if isinstance(x, bool)]
    return size, *corners, *(x if a == axis else None for a, x in enumerate(scales))


def _padding(axis: int, size: Shape, rest: Sequence[Any]) -> tuple[Any, ...]:
    own = len(size) - 1 - axis
    return (tuple(x * (n // 2 == own) for n, x in enumerate(rest[0])),)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in ("upsample_nearest", "_upsample_nearest_exact", f"upsample_{_linear}"):
        _register(f"{_name}{_rank}d", _rank, _resizing, 0)
    for _name in ("reflection", "replication"):
        _register(f"{_name}_pad{_rank}d", _rank, _padding, 1)
for _name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    _register(_name, 2, _resizing, 0)
for _rank in (2, 3):
    _register(f"_adaptive_avg_pool{_rank}d", _rank, lambda _, size, __: (size,), 0)
