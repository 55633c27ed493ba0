"""Operators that map each axis of an image linearly: resizing, adaptive averages, and padding from edges.

Along one axis such an operator is a sparse matrix. Torch's CPU is asked for it, by running the operator on
an identity matrix, so every convention about corners and scales is torch's own. Each result is then a
weighted sum of a few taps, and the gradient uses the transposed matrix.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gingham.base.dtypes import F64, I32, Array, is_float
from gingham.base.errors import NotOnDeviceError
from gingham.frontends.pytorch import private
from gingham.frontends.pytorch.rules.pooling import channels_last
from gingham.frontends.pytorch.rules.table import AtenOp, rule, wide
from gingham.graph.lowering.indexing import take_along
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.tensor import Tensor, constant, where

LARGEST_MATRIX = 1 << 25
AlongOne = Callable[[int, list[int], Sequence[Any]], list[Any]]
"""From an axis, a size that is 2 along all others, and the arguments after the size, to all arguments."""


def _resampled(x: Tensor, axis: int, matrix: Array) -> Tensor:
    """`matrix` has a row for each result."""
    width = max(int((matrix != 0).sum(1).max()), 1)
    taps = np.argsort(matrix == 0, axis=1, kind="stable")[:, :width]
    weights = np.take_along_axis(matrix, taps, 1)
    shape = (width, *x.shape[:axis], len(matrix), *x.shape[axis + 1 :])

    def spread(table: Array) -> Tensor:
        return constant(np.ascontiguousarray(table.T)).broadcast(shape, [0, axis + 1])

    values = take_along(x.broadcast((width, *x.shape)), spread(taps.astype(I32)), axis + 1)
    if not (weights == 1).all():
        if not is_float(x.dtype):
            raise NotOnDeviceError("it interpolates integers")
        shares = spread(weights.astype(x.dtype))
        values = where(shares.eq(0), 0, values * shares)
    return reduce_with("add", values, [0])


def _matrices(
    name: str,
    along_one: AlongOne,
    inputs: Sequence[int],
    outputs: Sequence[int],
    rest: Sequence[Any],
    x: Tensor,
) -> list[Array]:
    matrices, dtype = [], torch.float64 if x.dtype == F64 else torch.float32
    for axis, (extent, count) in enumerate(zip(inputs, outputs, strict=True)):
        if extent * max(extent, count) > LARGEST_MATRIX:
            raise NotOnDeviceError("one of its axes is very long")
        # Along the other axes the image is constant. With an extent of 1, torch takes wrong short cuts.
        before, after = (
            [n if a == axis else 2 for a in range(len(inputs))] for n in (extent, count)
        )
        line = [extent if a == axis else 1 for a in range(len(inputs))]
        basis = torch.eye(extent, dtype=dtype, device="cpu").view(1, extent, *line)
        basis = basis.expand(1, extent, *before).contiguous()
        images = private.overload_named(f"aten::{name}")(basis, *along_one(axis, after, rest))
        matrices.append(
            np.from_dlpack(images[0].movedim(axis + 1, 1).reshape(extent, count, -1))[..., 0].T
        )
    return matrices


def _applied(x: Tensor, matrices: Sequence[Array]) -> Tensor:
    x = channels_last(wide(x), len(matrices))
    for axis, matrix in enumerate(matrices, 1):
        x = _resampled(x, axis, matrix)
    return x.move_axis(-1, 1)


def _register(name: str, rank: int, along_one: AlongOne, skipped: int) -> None:
    """The gradient has so many arguments that the operator lacks, before those that they share."""

    @rule(name)
    def forward(op: AtenOp, x: Tensor, *rest: Any) -> Tensor:
        return _applied(x, _matrices(name, along_one, x.shape[-rank:], op.shape[-rank:], rest, x))

    @rule(f"{name}_backward")
    def backward(op: AtenOp, g: Tensor, *rest: Any) -> Tensor:
        matrices = _matrices(name, along_one, op.shape[-rank:], g.shape[-rank:], rest[skipped:], g)
        return _applied(g, [x.T for x in matrices])


def _resizing(axis: int, size: list[int], rest: Sequence[Any]) -> list[Any]:
    """The arguments end in a scale for each axis. Before those may come `align_corners`."""
    *earlier, scales = *rest[: -len(size)], rest[-len(size) :]
    corners = [x for x in earlier if isinstance(x, bool)]
    return [size, *corners, *(x if a == axis else None for a, x in enumerate(scales))]


def _padding(axis: int, size: list[int], rest: Sequence[Any]) -> list[Any]:
    own = len(size) - 1 - axis
    return [[x * (n // 2 == own) for n, x in enumerate(rest[0])]]


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in ("upsample_nearest", "_upsample_nearest_exact", f"upsample_{_linear}"):
        _register(f"{_name}{_rank}d", _rank, _resizing, 0)
    for _name in ("reflection", "replication"):
        _register(f"{_name}_pad{_rank}d", _rank, _padding, 1)
for _name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    _register(_name, 2, _resizing, 0)
for _rank in (2, 3):
    _register(f"_adaptive_avg_pool{_rank}d", _rank, lambda _, size, __: [size], 0)
