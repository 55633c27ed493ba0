"""Reads at positions that depend on data, and overwriting a slice.

The address is index algebra as ever, with one more variable for each start that comes from data.
Starts are clamped, so those variables have ranges, and no address can leave its array.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gingham.graph.index import ZERO, Index, Var
from gingham.graph.nodes import Gather, Node, Update
from gingham.graph.sizes import surely_at_most
from gingham.graph.tensor import Shape, Tensor, coordinates, full


class Indexing(NamedTuple):
    """StableHLO's dimension numbers, which gather and scatter share under different names."""

    window_axes: Sequence[int]
    """Of the gathered result, or of the updates."""
    collapsed_axes: Sequence[int]
    batch_axes: Sequence[int]
    index_batch_axes: Sequence[int]
    indexed_axes: Sequence[int]
    index_vector_axis: int

    def starts(self, indices: Tensor, shape: Shape) -> dict[int, Tensor]:
        """For each indexed axis of the operand, where the window of each element of `shape` starts."""
        if self.index_vector_axis == indices.rank:
            indices = indices.reshape(*indices.shape, 1)
        at = self._batch_coordinates(shape)
        before, after = at[: self.index_vector_axis], at[self.index_vector_axis :]
        return {
            axis: indices.read_at(shape, [*before, ZERO + number, *after])
            for number, axis in enumerate(self.indexed_axes)
        }

    def offsets(self, operand: Tensor, shape: Shape) -> list[Index]:
        """The operand's coordinates for each element of `shape`, were every start 0."""
        source = [ZERO] * operand.rank
        spanned = operand.other_axes(*self.collapsed_axes, *self.batch_axes)
        for axis, window_axis in zip(spanned, self.window_axes, strict=True):
            source[axis] = coordinates(shape)[window_axis]
        batch = self._batch_coordinates(shape)
        for axis, index_axis in zip(self.batch_axes, self.index_batch_axes, strict=True):
            source[axis] = batch[index_axis - (index_axis > self.index_vector_axis)]
        return source

    def _batch_coordinates(self, shape: Shape) -> list[Index]:
        return [at for axis, at in enumerate(coordinates(shape)) if axis not in self.window_axes]


def gather(
    operand: Tensor, indices: Tensor, indexing: Indexing, sizes: Sequence[int], shape: Shape
) -> Tensor:
    if 0 in shape or not operand.size:
        return full(shape, 0, operand.dtype)
    offsets, starts = indexing.offsets(operand, shape), indexing.starts(indices, shape)
    return _gather(operand, offsets, starts, sizes, shape)


def dynamic_slice(operand: Tensor, starts: Sequence[Tensor], shape: Shape) -> Tensor:
    return _gather(operand, coordinates(shape), dict(enumerate(starts)), shape, shape)


def take_along(operand: Tensor, indices: Tensor, axis: int) -> Tensor:
    """As NumPy's take_along_axis, with indices clamped."""
    axis %= operand.rank
    offsets = [ZERO if a == axis else at for a, at in enumerate(coordinates(indices.shape))]
    return _gather(operand, offsets, {axis: indices}, [1] * operand.rank, indices.shape)


def dynamic_update_slice(operand: Tensor, update: Tensor, starts: Sequence[Tensor]) -> Tensor:
    if update.size in (0, operand.size):
        return update if update.size else operand
    offsets = coordinates(update.shape)
    address, moved = _shifted(operand, offsets, dict(enumerate(starts)), update.shape)
    operands = [operand.node, update.node, *moved.values()]
    node = Node(Update(address, tuple(moved)), operands, operand.dtype, operand.size)
    return Tensor(node, operand.shape)


def _gather(
    operand: Tensor,
    offsets: Sequence[Index],
    starts: dict[int, Tensor],
    sizes: Sequence[int],
    shape: Shape,
) -> Tensor:
    address, moved = _shifted(operand, offsets, starts, sizes)
    operands = [operand.node, *moved.values()]
    return Tensor(
        Node(Gather(address, tuple(moved)), operands, operand.dtype, math.prod(shape)), shape
    )


def _shifted(
    operand: Tensor, offsets: Sequence[Index], starts: dict[int, Tensor], sizes: Sequence[int]
) -> tuple[Index, dict[Var, Node]]:
    """The address of a window of `sizes` that may start anywhere it fits, and its variables."""
    source, moved = list(offsets), {}
    for axis, start in starts.items():
        if not surely_at_most(room := operand.shape[axis] - sizes[axis], 0):
            variable = Var(f"start{axis}", room + 1)
            source[axis] += variable.index
            moved[variable] = start.node
    return operand.address_of(source), moved
