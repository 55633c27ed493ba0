"""Stable sorts by integer keys, in linear time, and the selection of the least few.

A `Sort` node orders a block that fits in local memory. With each key's position as its lowest bits, that is
stable and gives the order. A longer row is sorted by one digit of the key after another, the lowest first
(Satish, Harris and Garland, "Designing efficient sorting algorithms for manycore GPUs"). For each digit:

1. Every block is sorted by the digit.
2. A binary search finds where each of the digit's values starts in each block, and so how often it occurs.
3. The running totals of those counts, by value and then by block, say where each such run goes.
4. A scatter moves the runs there. Its neighbouring items mostly write neighbouring words.

To select, every block is sorted and keeps its first few, until one block is left.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gingham.base.dtypes import BOOL, I32, I64, U32, bits, is_float, is_signed_integer, unsigned
from gingham.base.target import ceil_div
from gingham.graph.lowering.indexing import take_along
from gingham.graph.lowering.numerics import total_order_key
from gingham.graph.lowering.reductions import monoid, running_totals, trace_combiner
from gingham.graph.nodes import Node, Scatter, Sort
from gingham.graph.sizes import bounded, is_symbolic, typical
from gingham.graph.tensor import Tensor, coordinates, from_index, full, iota, scalar, where

PLACE_BITS = 11
BLOCK = 1 << PLACE_BITS
"""Two words of each fill the least local memory that a device may have."""
DIGIT_BITS, SHORT_DIGIT_BITS, MANY_KEYS = PLACE_BITS, 9, 1 << 19
"""Long digits take fewer launches. Short ones move longer runs, which matters to many keys."""
MOST_SELECTED = BLOCK // 4


class Key(NamedTuple):
    values: Tensor
    """Unsigned."""
    bits: int

    @classmethod
    def of(cls, x: Tensor, descending: bool) -> "Key":
        """One that orders as `x` does under `<`."""
        if is_float(x.dtype):
            x = total_order_key(where(x.eq(0), 0, x))
        if x.dtype == BOOL:
            return cls((~x if descending else x).astype(U32), 1)
        width = bits(x.dtype)
        sign = is_signed_integer(x.dtype) << width - 1
        values = x.bitcast(unsigned(x.dtype)).astype(U32 if width <= 32 else unsigned(x.dtype))
        return cls(values ^ (sign ^ descending * ((1 << width) - 1)), width)

    def words(self) -> list["Key"]:
        """The highest first."""
        low = Key(self.values.astype(U32), min(self.bits, 32))
        return [Key((self.values >> 32).astype(U32), self.bits - 32), low][self.bits <= 32 :]


def order_by(keys: Sequence[Key], kept: int | None = None) -> Tensor:
    """The positions along the last axis, in order. Those after the first `kept` may be left out."""
    *batch, length = keys[0].values.shape
    count = keys[0].values.size // length
    words = [Key(x.values.reshape(count, length), x.bits) for key in keys for x in key.words()]
    order = None
    if kept and not is_symbolic(kept) and kept <= MOST_SELECTED and len(words) == 1:
        order, words = _selected(words[0], kept), []
    for key in reversed(words):
        key = key if order is None else Key(take_along(key.values, order, 1), key.bits)
        new = _in_one_block(key) if bounded(length, BLOCK) else _by_digits(key)
        order = new if order is None else take_along(order, new, 1)
    assert order is not None
    return order.reshape(*batch, order.shape[1])


def _sorted(*words: Tensor) -> Tensor:
    shape = words[0].shape
    return Tensor(Node(Sort(shape[-1]), [x.node for x in words], U32, words[0].size), shape)


def _in_one_block(key: Key) -> Tensor:
    if is_symbolic(length := key.values.shape[-1]):  # A `Sort` has rows of a fixed length.
        room = next(1 << n for n in range(PLACE_BITS + 1) if bounded(length, 1 << n))
        filled = key.values.pad_axis(-1, 0, room - length, (1 << key.bits) - 1)
        return _in_one_block(Key(filled, key.bits)).slice_axis(-1, slice(length))
    places = iota(key.values.shape, -1, U32)
    if key.bits + PLACE_BITS > 32:
        return _sorted(key.values, places).astype(I32)
    return (_sorted(key.values << PLACE_BITS | places) & BLOCK - 1).astype(I32)


def _in_blocks(key: Key) -> Tensor:
    """What fills the last block sorts after all else."""
    count, length = key.values.shape
    padded = key.values.pad_axis(1, 0, -length % BLOCK, (1 << key.bits) - 1)
    return padded.reshape(count, ceil_div(length, BLOCK), BLOCK)


def _selected(key: Key, kept: int) -> Tensor:
    count, length = key.values.shape
    if bounded(length, BLOCK):
        return _in_one_block(key)
    best = _in_one_block(Key(_in_blocks(key), key.bits)).slice_axis(2, range(kept))
    places = (best + iota(best.shape, 1) * BLOCK).reshape(count, best.size // count)
    flat = _in_blocks(key).reshape(count, best.shape[1] * BLOCK)
    winners = _selected(Key(take_along(flat, places, 1), key.bits), kept)
    return take_along(places, winners.slice_axis(1, range(kept)), 1)


def _by_digits(key: Key) -> Tensor:
    values = _in_blocks(key)
    count, blocks, _ = values.shape
    order = iota((count, blocks * BLOCK), 1).reshape(*values.shape)
    passes = ceil_div(
        key.bits, DIGIT_BITS if typical(values.size) < MANY_KEYS else SHORT_DIGIT_BITS
    )
    width = ceil_div(key.bits, passes)
    row, _, place = coordinates(values.shape)
    start, dtype = row * (blocks * BLOCK) + place, I32 if values.size < 2**31 else I64
    for shift in range(0, key.bits, width):
        digits = values >> shift & (1 << width) - 1
        ranked = _sorted(digits << PLACE_BITS | iota(values.shape, 2, U32)).astype(I32)
        shifts = _shifts(_starts(ranked, 1 << width))
        places = take_along(shifts, ranked >> PLACE_BITS, 2).astype(dtype) + from_index(
            values.shape, start, dtype
        )
        values, order = (
            _moved(take_along(x, ranked & BLOCK - 1, 2), places) for x in (values, order)
        )
    return order.reshape(count, blocks * BLOCK).slice_axis(1, slice(key.values.shape[1]))


def _starts(ranked: Tensor, radix: int) -> Tensor:
    """For each block and each digit, how many of the block's digits are less."""
    shape = (*ranked.shape[:2], radix)
    least, passed = iota(shape, 2) * BLOCK, full(shape, 0, I32)
    for step in (*(1 << bit for bit in reversed(range(PLACE_BITS))), 1):
        passed += where(take_along(ranked, passed + (step - 1), 2) < least, scalar(step, I32), 0)
    return passed


def _shifts(starts: Tensor) -> Tensor:
    """For each block and each digit, from a place in the sorted block to that in the whole row."""
    count, blocks, radix = starts.shape
    ends = starts.pad_axis(2, -1, 1, BLOCK)
    sizes = (ends - starts).transpose(0, 2, 1).reshape(count, radix * blocks)
    (totals,) = running_totals([sizes], [scalar(0, I32)], monoid("add"))
    totals = totals.reshape(count, radix, blocks).transpose(0, 2, 1)
    return totals - ends


def _moved(x: Tensor, places: Tensor) -> Tensor:
    op = Scatter(1, trace_combiner(lambda _, new: [new], [x.dtype]), 1)
    operands = [full(x.shape, 0, x.dtype).node, places.node, x.node]
    return Tensor(Node(op, operands, x.dtype, x.size), x.shape)
