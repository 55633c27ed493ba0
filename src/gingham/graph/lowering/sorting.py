"""A stable sort along the last axis, for any comparator."""

from collections.abc import Sequence

import numpy as np

from gingham.base.dtypes import I32
from gingham.base.target import power_of_two_above
from gingham.graph.lowering.control import repeat
from gingham.graph.lowering.indexing import dynamic_slice, take_along
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.tensor import Function, Tensor, constant, iota, where

MOST_PAIRS = 1 << 22
"""Up to here, comparing every pair in two launches beats a sorting network's many."""


def sort(operands: Sequence[Tensor], less: Function) -> list[Tensor]:
    """`less` takes each operand's two candidates in turn, as StableHLO's comparators do."""
    if not operands[0].size or operands[0].shape[-1] == 1:
        return list(operands)
    order = argsort(operands, less)
    return [take_along(x, order, -1) for x in operands]


def argsort(keys: Sequence[Tensor], less: Function) -> Tensor:
    first = keys[0]
    few = first.size * first.shape[-1] <= MOST_PAIRS
    return _by_counting(keys, less) if few else _by_network(keys, less)


def _precedes(less: Function, a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    """A strict order on (*keys, original position), in which ties keep their places."""

    def compare(x: Sequence[Tensor], y: Sequence[Tensor]) -> Tensor:
        return less(*(key for pair in zip(x[:-1], y[:-1], strict=True) for key in pair))[0]

    return compare(a, b) | (~compare(b, a) & (a[-1] < b[-1]))


def _by_counting(keys: Sequence[Tensor], less: Function) -> Tensor:
    """An element's rank is the number of elements that precede it."""
    shape, last = keys[0].shape, keys[0].rank - 1
    pairs = (*shape, shape[-1])

    def across(x: Tensor, axis: int) -> Tensor:
        return x.broadcast(pairs, [*range(last), axis])

    own, other = iota(pairs, last), iota(pairs, last + 1)
    owns, others = ([across(x, axis) for x in keys] for axis in (last, last + 1))
    earlier = _precedes(less, [*others, other], [*owns, own])
    ranks = reduce_with("add", earlier.astype(I32), [last + 1])
    return reduce_with("maximum", where(across(ranks, last + 1).eq(own), other, 0), [last + 1])


def _by_network(keys: Sequence[Tensor], less: Function) -> Tensor:
    """A bitonic network in which every exchange puts the smaller element first.

    So elements beyond the end would never move, and the length need not be a power of two.
    """
    shape = keys[0].shape
    length = shape[-1]
    masks = []
    for level in range(power_of_two_above(length).bit_length() - 1):
        masks += [(2 << level) - 1, *(1 << lower for lower in reversed(range(level)))]

    def exchange(step: Tensor, *own: Tensor) -> list[Tensor]:
        here = iota(shape, -1)
        partner = here ^ dynamic_slice(constant(np.array(masks, I32)), [step], (1,))
        other = [take_along(x, partner, -1) for x in own]
        swap = (partner < length) & _precedes(less, other, own).eq(here < partner)
        return [where(swap, theirs, mine) for theirs, mine in zip(other, own, strict=True)]

    return repeat(len(masks), exchange, [*keys, iota(shape, -1)])[-1]
