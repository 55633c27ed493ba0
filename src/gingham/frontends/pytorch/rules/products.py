"""Matrix products and convolutions. A convolution works with its channels last: see `memory_order`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gingham.frontends.pytorch.rules.table import (
    AtenOp,
    Number,
    Value,
    cast,
    per_axis,
    require_alike,
    rule,
    wide,
)
from gingham.graph.lowering.contractions import contract, convolve
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.lowering.windows import Window
from gingham.graph.nodes import Copy, Node
from gingham.graph.tensor import Tensor, where


def matmul(a: Tensor, b: Tensor, allows_tf32: bool = False) -> Tensor:
    """Of matrices, or of equal batches of them."""
    require_alike(a, b)
    *batch, rows, length = a.shape
    count, columns = math.prod(batch), b.shape[-1]
    right = b.reshape(count, length, columns).transpose(0, 2, 1)
    return contract(a.reshape(count, rows, length), right, a.dtype, allows_tf32).reshape(
        *batch, rows, columns
    )


rule("dot vdot")(lambda _, a, b: matmul(a.reshape(1, a.size), b.reshape(b.size, 1)))
rule("mv")(lambda _, a, x: matmul(a, x.reshape(x.size, 1)))


def _added(base: Tensor, product: Tensor, beta: Value, alpha: Value) -> Tensor:
    """With a `beta` of 0, not even a NaN in the base counts."""
    require_alike(base, product)
    base, product = wide(base), wide(product)
    share = base * (factor := cast(beta, base.dtype))
    if (beta.known if isinstance(beta, Number) else beta) != 1:
        share = where(factor.eq(0), 0, share)
    return product * cast(alpha, base.dtype) + share


@rule("addmm baddbmm")
def addmm(op: AtenOp, base: Tensor, a: Tensor, b: Tensor, beta: Value, alpha: Value) -> Tensor:
    return _added(base, matmul(a, b, op.allows_tf32), beta, alpha)


@rule()
def addmv(_: AtenOp, base: Tensor, a: Tensor, x: Tensor, beta: Value, alpha: Value) -> Tensor:
    return _added(base, matmul(a, x.reshape(x.size, 1)).reshape(a.shape[0]), beta, alpha)


@rule()
def addbmm(_: AtenOp, base: Tensor, a: Tensor, b: Tensor, beta: Value, alpha: Value) -> Tensor:
    batch, rows, length = a.shape
    left = a.transpose(1, 0, 2).reshape(rows, batch * length)
    right = b.reshape(batch * length, b.shape[2])
    return _added(base, matmul(left, right), beta, alpha)


class _Convolution(NamedTuple):
    """Its three directions. A transposed convolution is the gradient of a plain one."""

    taps: Sequence[int]
    strides: Sequence[int]
    padding: Sequence[int]
    dilations: Sequence[int]
    groups: int
    allows_tf32: bool

    @classmethod
    def of(
        cls, op: AtenOp, weight: Tensor, *per_axes: Sequence[int], groups: int
    ) -> "_Convolution":
        strides, padding, dilations = (per_axis(x, weight.rank - 2) for x in per_axes)
        return cls(weight.shape[2:], strides, padding, dilations, groups, op.allows_tf32)

    def forward(self, x: Tensor, weight: Tensor, counts: Sequence[int]) -> Tensor:
        windows = [
            Window(k, s, p, (count - 1) * s + (k - 1) * d + 1 - extent - p, d)
            for k, s, p, d, extent, count in zip(*self[:4], x.shape[2:], counts, strict=True)
        ]
        kernel = self._stored(weight.transpose(*range(2, weight.rank), 1, 0))
        return self._convolved(x, kernel, windows)

    def for_input(self, g: Tensor, weight: Tensor, extents: Sequence[int]) -> Tensor:
        filters, channels, rank = *weight.shape[:2], len(self.taps)
        windows = [
            Window(k, 1, (k - 1) * d - p, extent + p - (count - 1) * s - 1, d, s)
            for k, s, p, d, extent, count in zip(*self[:4], extents, g.shape[2:], strict=True)
        ]
        grouped = weight.reshape(self.groups, filters // self.groups, channels, *self.taps)
        kernel = self._stored(grouped.transpose(*range(3, rank + 3), 1, 0, 2))
        kernel = kernel.reshape(*self.taps, filters // self.groups, self.groups * channels)
        return self._convolved(g, kernel.reverse(range(rank)), windows)

    def _convolved(self, x: Tensor, kernel: Tensor, windows: Sequence[Window]) -> Tensor:
        x, groups = x.move_axis(1, -1), (self.groups, 1)
        y = convolve(x, kernel, windows, *groups, x.dtype, allows_tf32=self.allows_tf32)
        return y.move_axis(-1, 1)

    def for_weight(self, x: Tensor, g: Tensor) -> Tensor:
        windows = [
            Window(count, d, p, (k - 1) * d + (count - 1) * s + 1 - extent - p, s)
            for k, s, p, d, extent, count in zip(*self[:4], x.shape[2:], g.shape[2:], strict=True)
        ]
        space = range(2, x.rank)
        sums = convolve(
            x.transpose(1, *space, 0),
            g.transpose(*space, 0, 1),
            windows,
            1,
            self.groups,
            x.dtype,
            True,
            True,
            self.allows_tf32,
        )
        return sums.transpose(x.rank - 1, *range(x.rank - 1))

    def _stored(self, kernel: Tensor) -> Tensor:
        """Torch has the taps innermost, and a product would gather its weights one by one."""
        if math.prod(self.taps) == 1:
            return kernel
        return Tensor(Node(Copy(), [kernel.node], kernel.dtype, kernel.size), kernel.shape)


@rule("convolution _convolution")
def convolution(
    op: AtenOp,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    is_transposed: bool,
    extra: list[int],
    groups: int,
    *hints: Any,
) -> Tensor:
    require_alike(x, weight, bias)
    layer = _Convolution.of(op, weight, strides, padding, dilations, groups=groups)
    y = (layer.for_input if is_transposed else layer.forward)(x, weight, op.shape[2:])
    return y if bias is None else y + bias.broadcast(y.shape, [1])


@rule()
def convolution_backward(
    op: AtenOp,
    g: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: list[int] | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    is_transposed: bool,
    extra: list[int],
    groups: int,
    wanted: list[bool],
) -> list[Tensor | None]:
    layer = _Convolution.of(op, weight, strides, padding, dilations, groups=groups)
    for_x = for_weight = None
    if op.types[0]:
        for_x = (layer.forward if is_transposed else layer.for_input)(g, weight, x.shape[2:])
    if op.types[1]:
        for_weight = layer.for_weight(g, x) if is_transposed else layer.for_weight(x, g)
    return [for_x, for_weight, reduce_with("add", g, g.other_axes(1))]
