"""Operators that make tensors, or copy and rearrange them."""

import math
from typing import Any

from gingham.base.dtypes import BOOL, F32, F64, I32, I64, U32, U64, extremes
from gingham.frontends.pytorch.rules.table import (
    AtenOp,
    Complaint,
    Limit,
    Number,
    Value,
    axes_of,
    cast,
    linear_rule,
    rule,
)
from gingham.graph.lowering import generators
from gingham.graph.lowering.complex import Complex
from gingham.graph.lowering.indexing import take_along
from gingham.graph.nodes import Copy, Elementwise, Node
from gingham.graph.sizes import is_symbolic
from gingham.graph.tensor import Tensor, apply, concatenate, iota, stack, where


@rule("clone _to_copy", takes_complex=True)
def unchanged(op: AtenOp, x: Tensor | Complex, *options: Any) -> Tensor | Complex:
    """GradScaler inverts its scale by way of float64, which many devices lack. Float32 does as well."""
    if isinstance(x, Tensor) and (x.size, op.dtype, x.node.op) == (1, F32, Elementwise("divide")):
        one, scale = x.node.operands
        if one.is_literal and one.values == 1 and scale.op == Elementwise("convert"):
            if (source := scale.operands[0]).dtype == F32:
                return 1 / Tensor(source, x.shape)
    return x


@rule("copy fill", takes_complex=True)
def overwritten(_: AtenOp, old: Tensor | Complex, new: Value, *options: Any) -> Value:
    return new


@rule("zero _efficientzerotensor", takes_complex=True)
def zeros(*_: Any) -> float:
    return 0


@rule("arange.start_step")
def arange(op: AtenOp, start: int, end: int, step: int, *options: Any) -> Tensor:
    return iota(op.shape, 0, I64) * step + start


@rule("arange.start")
def arange_from(op: AtenOp, start: int, end: int, *options: Any) -> Tensor:
    return arange(op, start, end, 1)


@rule("arange")
def arange_to(op: AtenOp, *options: Any) -> Tensor:
    return iota(op.shape, 0, I64)


@rule()
def eye(op: AtenOp, *options: Any) -> Tensor:
    return iota(op.shape, 0).eq(iota(op.shape, 1))


@rule()
def random_bits(op: AtenOp, like: Tensor, key: Value, *options: Any) -> Tensor:
    """The key is first copied into an array of its own, so that all layers have the same kernels."""
    state = stack([cast(key, I64).bitcast(U64), cast(0, U64)])
    own = Tensor(Node(Copy(), [state.node], U64, 2), (2,))
    return generators.threefry(own, (math.prod(op.shape),), op.dtype)[1]


@rule()
def uniform_sample(op: AtenOp, like: Tensor, key: Value, *options: Any) -> Tensor:
    """In [0, 1), with as many bits as a float holds."""
    dtype, kept = (U64, 53) if op.dtype == F64 else (U32, 24)
    bits = random_bits(AtenOp([(op.shape, dtype)]), like, key)
    return (bits >> 8 * dtype.itemsize - kept).astype(op.dtype) * 2.0**-kept


@rule("_assert_async")
def require(op: AtenOp, holds: Tensor, text: str = "An assertion on the device has failed") -> None:
    complaint = Complaint(RuntimeError, text.replace("{", "{{").replace("}", "}}"))
    op.confine(holds.astype(BOOL), Limit(1, 1, None, complaint))


@linear_rule()
def cat(op: AtenOp, tensors: list[Tensor], dim: int) -> Tensor:
    parts = [x.astype(op.dtype) for x in tensors if x.size]
    if len(op.shape) == 4 and dim % 4 == 1:  # Images keep their channels last.
        return concatenate([x.move_axis(1, -1) for x in parts], -1).move_axis(-1, 1)
    return concatenate(parts, dim)


@linear_rule()
def flip(_: AtenOp, x: Tensor, dims: list[int]) -> Tensor:
    return x.reverse(axes_of(x, dims)) if dims else x


@linear_rule(scalars_are_places=True)
def roll(_: AtenOp, x: Tensor, shifts: list[Number], dims: list[int]) -> Tensor:
    x = x if dims else x.reshape(x.size)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        length = x.shape[dim]
        if shift.known is None or is_symbolic(length):
            ahead = (length - apply("remainder", cast(shift, I64), length)).astype(I32)
            x = take_along(x, apply("remainder", iota(x.shape, dim) + ahead, length), dim)
        else:
            cut = -shift.known % length
            x = concatenate(
                [x.slice_axis(dim, range(cut, length)), x.slice_axis(dim, range(cut))], dim
            )
    return x


@rule(takes_complex=True)
def constant_pad_nd(op: AtenOp, x: Tensor | Complex, amounts: list[int], value: Value) -> Any:
    """What comes after follows from the result's shape, which needs no assumption about moving amounts."""
    befores = [0] * (len(x.shape) - len(amounts) // 2) + amounts[-2::-2]
    axes = zip(befores, x.shape, op.shape, strict=True)
    padding = [(before, padded - extent - before, 0) for before, extent, padded in axes]
    if isinstance(x, Complex):
        return Complex(x.real.pad(cast(value, x.real.dtype), padding), x.imag.pad(0, padding))
    return x.pad(cast(value, x.dtype), padding)


@linear_rule()
def slice_backward(
    _: AtenOp, g: Tensor, shape: list[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    dim %= g.rank
    before = max(start + shape[dim], 0) if start < 0 else min(start, shape[dim])
    after = shape[dim] - before - max((g.shape[dim] - 1) * step + 1, 0)
    return g.pad(0, [(before, after, step - 1) if a == dim else (0, 0, 0) for a in range(g.rank)])


@linear_rule()
def select_backward(op: AtenOp, g: Tensor, shape: list[int], dim: int, index: int) -> Tensor:
    dim %= len(shape)
    index += shape[dim] * (index < 0)
    return slice_backward(
        op, g.reshape(*shape[:dim], 1, *shape[dim + 1 :]), shape, dim, index, index + 1, 1
    )


@linear_rule(scalars_are_places=True)
def tril(_: AtenOp, x: Tensor, diagonal: Value) -> Tensor:
    return where(iota(x.shape, -1) - iota(x.shape, -2) <= _narrowed(diagonal), x, 0)


@linear_rule(scalars_are_places=True)
def triu(_: AtenOp, x: Tensor, diagonal: Value) -> Tensor:
    return where(iota(x.shape, -1) - iota(x.shape, -2) >= _narrowed(diagonal), x, 0)


def _narrowed(diagonal: Value) -> Tensor:
    lowest, highest = extremes(I32)
    return apply("minimum", apply("maximum", cast(diagonal, I64), lowest), highest).astype(I32)


@linear_rule()
def pixel_shuffle(_: AtenOp, x: Tensor, factor: int) -> Tensor:
    *_batch, height, width = x.shape
    count = math.prod(x.shape[:-2]) // factor**2
    return x.reshape(count, factor, factor, height, width).transpose(0, 3, 1, 4, 2)
