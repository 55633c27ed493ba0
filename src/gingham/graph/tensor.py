"""Nodes with shapes, and NumPy's vocabulary for building them. Lowerings are written in this."""

from __future__ import annotations

import functools
import itertools
import math
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gingham.base.dtypes import (
    BOOL,
    I32,
    Array,
    DType,
    bits,
    extremes,
    is_float,
    is_signed_integer,
    is_small,
    signed,
    unsigned,
    widened,
)
from gingham.base.target import ceil_div
from gingham.graph import nodes
from gingham.graph.index import ZERO, Index, Var, flatten, unflatten
from gingham.graph.nodes import Elementwise, Iota, Node, Piece, View, element
from gingham.graph.sizes import are_equal, assume_equal, assume_if_at_most, is_symbolic

Shape = tuple[int, ...]
Kept = range | slice
"""Positions along an axis. A slice may have symbolic ends, which must lie within the axis."""
COMPARISONS = ("eq", "ne", "lt", "le")
MOST_PIECES = 8


@functools.lru_cache(maxsize=4096)
def coordinates(shape: Shape) -> tuple[Index, ...]:
    """Each axis's coordinate, as a function of the flat position."""
    return tuple(unflatten(element(math.prod(shape)).index, shape))


@dataclass(frozen=True, eq=False)
class Tensor:
    node: Node
    shape: Shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def rank(self) -> int:
        return len(self.shape)

    def extents(self, axes: Iterable[int]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def other_axes(self, *excluded: int) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in excluded]

    # Views

    def reshape(self, *shape: int) -> Tensor:
        if (size := math.prod(shape)) == self.size:
            return Tensor(self.node, shape)
        assert are_equal(size, self.size), (shape, self.shape)
        return Tensor(nodes.view(self.node, element(size).index, size), shape)

    def read_at(self, shape: Shape, source: Sequence[Index]) -> Tensor:
        """A tensor of `shape`, read from here at `source`, a function of `coordinates(shape)`."""
        if is_empty(shape) or not self.size:
            return full(shape, 0, self.dtype)
        return Tensor(nodes.view(self.node, self.address_of(source), math.prod(shape)), shape)

    def address_of(self, source: Sequence[Index]) -> Index:
        """A program serves only the sizes at which it stays inside, such as 16 or more for a top 16."""
        for coordinate, extent in zip(source, self.shape, strict=True):
            if is_symbolic(extent) or coordinate.is_symbolic:
                assume_if_at_most(0, coordinate.low)
                assume_if_at_most(coordinate.high, extent - 1)
        return flatten(source, self.shape)

    def broadcast(self, shape: Shape, axes: Sequence[int] | None = None) -> Tensor:
        """`axes` says where each present axis goes. By default they go last."""
        if self.size == 1 and 0 not in shape:
            return Tensor(nodes.view(self.node, ZERO, math.prod(shape)), shape)
        axes = range(len(shape) - self.rank, len(shape)) if axes is None else axes
        at = coordinates(shape)
        source = []
        for axis, extent in zip(axes, self.shape, strict=True):
            source.append(ZERO if extent in (0, 1) else at[axis])
            if is_symbolic(extent - shape[axis]) and extent != 1:
                assume_equal(extent, shape[axis])
        return self.read_at(shape, source)

    def transpose(self, *order: int) -> Tensor:
        return self.broadcast(self.extents(order), [order.index(a) for a in range(self.rank)])

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = self.other_axes(source % self.rank)
        order.insert(destination % self.rank, source % self.rank)
        return self.transpose(*order)

    def slice(self, *kept: Kept) -> Tensor:
        steps = [(x.start or 0, x.step or 1) for x in kept]
        shape = tuple(
            len(x) if isinstance(x, range) else ceil_div(x.stop - start, step)
            for x, (start, step) in zip(kept, steps, strict=True)
        )
        at = zip(coordinates(shape), steps, strict=True)
        return self.read_at(shape, [c * step + start for c, (start, step) in at])

    def slice_axis(self, axis: int, kept: Kept) -> Tensor:
        axis %= self.rank
        return self.slice(*(kept if a == axis else slice(n) for a, n in enumerate(self.shape)))

    def reverse(self, axes: Sequence[int]) -> Tensor:
        extents = enumerate(self.shape)
        return self.slice(*(slice(n - 1, -1, -1) if a in axes else slice(n) for a, n in extents))

    def pad(self, fill: Tensor | float, padding: Sequence[tuple[int, int, int]]) -> Tensor:
        """For each axis: how much goes before, after and between elements. Negative amounts cut."""
        fill = fill if isinstance(fill, Tensor) else scalar(fill, self.dtype)
        axes = list(zip(self.shape, padding, strict=True))
        shape = tuple(max(lo + n + max(n - 1, 0) * gap + hi, 0) for n, (lo, hi, gap) in axes)
        if not self.size or is_empty(shape):
            return fill.broadcast(shape)
        source, conditions = [], []
        for at, (extent, (before, _, gap)) in zip(coordinates(shape), axes, strict=True):
            coordinate, between = divmod(at - before, gap + 1)
            source.append(coordinate)
            conditions += [coordinate, extent - 1 - coordinate, 0 - between]
        return _piecewise([self._piece(source, conditions), (fill.node, Piece(ZERO))], shape)

    def _piece(self, source: Sequence[Index], conditions: Sequence[Index]) -> tuple[Node, Piece]:
        """Reads at coordinates that are in range only under the conditions.

        Views are looked through first, while the ranges are still known and divisions cancel.
        """
        inside = [Var(f"axis{axis}", extent) for axis, extent in enumerate(self.shape)]
        node, address = self.node, flatten([variable.index for variable in inside], self.shape)
        while (inner := node.plain_address) is not None:
            node, address = node.operands[0], node.at(inner, address)
        return node, Piece(
            address.substitute(dict(zip(inside, source, strict=True))), tuple(conditions)
        )

    def pad_axis(self, axis: int, before: int, after: int, fill: Tensor | float = 0) -> Tensor:
        amounts = [
            (before, after, 0) if a == axis % self.rank else (0, 0, 0) for a in range(self.rank)
        ]
        return self.pad(fill, amounts)

    # Arithmetic

    def astype(self, dtype: DType) -> Tensor:
        """A small type is converted only to and from its widened one."""
        x = self
        if is_small(x.dtype) and dtype not in (x.dtype, widened(x.dtype)):
            x = x.astype(widened(x.dtype))
        if is_small(dtype) and x.dtype not in (dtype, widened(dtype)):
            saturates = is_float(x.dtype) and not is_float(dtype)
            x = x.astype(widened(dtype))
            if saturates:
                lowest, highest = extremes(dtype)
                x = apply("minimum", apply("maximum", x, lowest), highest)
        return x if dtype == x.dtype else apply("convert", x, dtype=dtype)

    def bitcast(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else apply("bitcast", self, dtype=dtype)

    def eq(self, other: Operand) -> Tensor:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Tensor:
        return apply("ne", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return apply("le", other, self)

    def __add__(self, other: Operand) -> Tensor:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return apply("divide", other, self)

    def __neg__(self) -> Tensor:
        return apply("negate", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Tensor:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return apply("xor", self, other)

    def __invert__(self) -> Tensor:
        return apply("not", self)

    def __lshift__(self, other: Operand) -> Tensor:
        return apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        kind = "arithmetic" if is_signed_integer(self.dtype) else "logical"
        return apply(f"shift_right_{kind}", self, other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Tensor | float


def is_empty(shape: Shape) -> bool:
    """If not, a symbolic extent is assumed to stay positive."""
    return any(extent < 1 for extent in shape)


def constant(values: Array) -> Tensor:
    return Tensor(nodes.constant(values), values.shape)


def scalar(value: float, dtype: DType) -> Tensor:
    if is_symbolic(value):
        return from_index((), ZERO + typing.cast(int, value), widened(dtype)).astype(dtype)
    return constant(np.array(value, dtype))


def full(shape: Shape, value: float, dtype: DType) -> Tensor:
    if is_empty(shape):
        return Tensor(nodes.constant(np.empty(0, dtype)), shape)
    return scalar(value, dtype).broadcast(shape)


def from_index(shape: Shape, value: Index, dtype: DType = I32) -> Tensor:
    """A tensor whose elements are a function of `coordinates(shape)`."""
    return Tensor(Node(Iota(value), (), dtype, math.prod(shape)), shape)


def iota(shape: Shape, axis: int, dtype: DType = I32) -> Tensor:
    return from_index(shape, coordinates(shape)[axis], dtype)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for extents in itertools.zip_longest(*(x[::-1] for x in shapes), fillvalue=1):
        first, *others = [n for n in extents if n != 1] or [1]
        if not all(are_equal(first, n) for n in others):
            raise ValueError(f"the shapes {shapes} cannot be broadcast together")
        result.append(first)
    return tuple(result[::-1])


def apply(name: str, *operands: Operand, dtype: DType | None = None) -> Tensor:
    """An elementwise operation, with NumPy's broadcasting. Numbers take the last tensor's type."""
    given = [x for x in operands if isinstance(x, Tensor)]
    if is_small(given[-1].dtype) and name not in ("convert", "bitcast", "select"):
        return _apply_widened(name, operands, given[-1].dtype)
    shape = given[0].shape
    if any(x.shape != shape for x in given):
        shape = broadcast_shapes(*(x.shape for x in given))
    tensors = (x if isinstance(x, Tensor) else scalar(x, given[-1].dtype) for x in operands)
    inputs = [(x if x.shape == shape or x.size == 1 else x.broadcast(shape)).node for x in tensors]
    if dtype is None:
        dtype = BOOL if name in COMPARISONS else given[-1].dtype
    return Tensor(Node(Elementwise(name), inputs, dtype, math.prod(shape)), shape)


def _apply_widened(name: str, operands: Sequence[Operand], dtype: DType) -> Tensor:
    """Operations on bits see the small type's own, extended with the sign or with zeros."""
    on_zeros = name in ("shift_right_logical", "popcnt", "count_leading_zeros")
    seen = unsigned(dtype) if on_zeros else signed(dtype) if "arithmetic" in name else dtype
    wide = (x.bitcast(seen).astype(widened(seen)) if isinstance(x, Tensor) else x for x in operands)
    result = apply(name, *wide)
    if name == "count_leading_zeros":
        result -= bits(result.dtype) - bits(dtype)
    return result if name in COMPARISONS else result.astype(dtype)


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    return apply("select", condition, if_true, if_false)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    axis %= tensors[0].rank
    shape = tuple(
        sum(x.shape[a] for x in tensors) if a == axis else n for a, n in enumerate(tensors[0].shape)
    )
    if 0 in shape:
        return full(shape, 0, tensors[0].dtype)
    tensors = [x for x in tensors if x.size]
    if len(tensors) > MOST_PIECES:
        starts = range(0, len(tensors), MOST_PIECES)
        return concatenate([concatenate(tensors[s : s + MOST_PIECES], axis) for s in starts], axis)
    pieces, start = [], 0
    for tensor in tensors:
        at = list(coordinates(shape))
        at[axis] -= start
        for other in tensor.other_axes(axis):
            assume_equal(tensor.shape[other], shape[other])
        pieces.append(tensor._piece(at, [tensor.shape[axis] - 1 - at[axis]]))
        start += tensor.shape[axis]
    return _piecewise(pieces, shape)


def stack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors along a new last axis."""
    return concatenate([x.reshape(*x.shape, 1) for x in tensors], -1)


def _piecewise(sources: Sequence[tuple[Node, Piece]], shape: Shape) -> Tensor:
    operands, pieces = zip(*sources, strict=True)
    op = View((*pieces[:-1], Piece(pieces[-1].address)))
    return Tensor(Node(op, operands, operands[0].dtype, math.prod(shape)), shape)


Function = Callable[..., Sequence[Tensor]]
"""From tensors to tensors: a combiner, a comparator, a loop's body or a branch."""
