"""The template that sorts short rows in local memory, with Batcher's bitonic network.

At each level, sorted runs of alternate directions are merged in pairs, by exchanging elements at half the
new run's length, then at a quarter, and so on down to neighbours. An item takes eight elements that meet only
each other in three successive distances, so three rounds cost one trip through local memory. Where a level's
last trip has fewer than three left, it repeats earlier ones, which changes nothing.

A run that must descend is read and written backwards. A row is filled to a power of two with the
greatest number.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from gingham.base.dtypes import U32
from gingham.base.target import Target, ceil_div, power_of_two_above
from gingham.graph.fragment import Part
from gingham.graph.index import ZERO, Index
from gingham.graph.sizes import typical
from gingham.kernels import ir
from gingham.kernels.builder import Value
from gingham.kernels.elements import Elements
from gingham.kernels.variant import Variant

ROUNDS = 3
HELD = 1 << ROUNDS
GROUP, BANKS = 256, 32
GREATEST = 0xFFFFFFFF
Number = list[Value]
"""Its words, the highest first."""


@dataclass(frozen=True)
class Bitonic:
    part: Part
    group_size: int
    length: int
    """Of a filled row."""
    slots: int
    """Rows that a group sorts."""

    @property
    def groups(self) -> int:
        return ceil_div(self.part.axes.row.extent, self.slots)

    def emit(self, elements: Elements, group: Index, item: Index) -> None:
        k, (output,), axes = elements.k, self.part.outputs, self.part.axes
        size, levels = self.slots * self.length, self.length.bit_length() - 1
        buffers = [k.local(U32, size) for _ in output.node.operands]
        with k.shared_out("share", size // HELD, item) as share:
            held = self._read(elements, group, share)
            for rounds in range(1, ROUNDS + 1):
                _merge(held, rounds)
            first = k.position(share * HELD).astype(U32)
            self._put(buffers, self._places(first, k.literal(0, U32), k.literal(ROUNDS, U32)), held)
        k.barrier(self.group_size)
        if levels > ROUNDS:
            with k.loop("level", levels + 1, start=ZERO + ROUNDS + 1) as level:
                with k.loop("trip", levels, stop=(level + ROUNDS - 1) // ROUNDS) as trip:
                    lowest = k.op("max", k.position(level - (trip + 1) * ROUNDS), 0).astype(U32)
                    with k.shared_out("share", size // HELD, item) as share:
                        number = k.position(share).astype(U32)
                        first = number + (number >> lowest << lowest) * (HELD - 1)
                        places = self._places(first, lowest, k.position(level).astype(U32))
                        held = [[k.load(x, place) for x in buffers] for place in places]
                        _merge(held, ROUNDS)
                        self._put(buffers, places, held)
                    k.barrier(self.group_size)
        with k.shared_out("place", size, item, HELD) as place:
            slot, term = divmod(place, self.length)
            with k.below("row", group * self.slots + slot, axes.row.extent) as row:
                with k.below("term", term, axes.term.extent) as term:
                    address = k.define("address", _swizzled(k.position(place).astype(U32)), size)
                    elements.store(
                        output, row * axes.term.extent + term, k.load(buffers[-1], address)
                    )

    def _read(self, elements: Elements, group: Index, share: Index) -> list[Number]:
        """Any of the row's elements will do, so neighbouring items take neighbours."""
        k, axes, words = elements.k, self.part.axes, self.part.outputs[0].node.operands
        slot, first = divmod(share, self.length // HELD)
        row, held = k.at_most("row", group * self.slots + slot, axes.row.extent - 1), []
        for start in range(0, self.length, self.length // HELD):
            held.append([k.variable(k.literal(GREATEST, U32)) for _ in words])
            if start < axes.term.extent:
                with k.below("term", first + start, axes.term.extent) as term:
                    for variable, word in zip(held[-1], words, strict=True):
                        variable.set(elements.at(word, row * axes.term.extent + term))
        return held

    def _places(self, first: Value, lowest: Value, level: Value) -> list[Index]:
        """Of the elements that differ from `first` in the bits from `lowest` up, in ascending order."""
        k, size = first.k, self.slots * self.length
        descends = (first & self.length - 1) >> level & 1
        start = _swizzled(first ^ descends * (HELD - 1) << lowest)
        steps = (_swizzled(k.literal(n, U32) << lowest) for n in range(HELD))
        return [k.define("address", start ^ step, size) for step in steps]

    def _put(
        self, buffers: Sequence[ir.Buffer], places: Sequence[Index], held: Sequence[Number]
    ) -> None:
        for place, number in zip(places, held, strict=True):
            for buffer, word in zip(buffers, number, strict=True):
                word.k.store(buffer, place, word)


def _swizzled(place: Value) -> Value:
    """Spreads what neighbouring items take over the banks of local memory, at every distance."""
    return place ^ place >> ROUNDS & BANKS - 1


def _merge(held: list[Number], level: int) -> None:
    """Sorts each bitonic run of 2^level, the first one upwards and then in turn."""
    for bit, low in itertools.product(reversed(range(level)), range(HELD)):
        if (high := low | 1 << bit) != low:
            a, b = (high, low) if low >> level & 1 else (low, high)
            held[a], held[b] = _in_order(held[a], held[b])


def _in_order(a: Number, b: Number) -> tuple[Number, Number]:
    k, pairs = a[0].k, list(zip(a, b, strict=True))
    if len(pairs) == 1:
        return [k.op("min", *a, *b)], [k.op("max", *a, *b)]
    less = a[-1] < b[-1]
    for x, y in reversed(pairs[:-1]):
        less = (x < y) | (x.eq(y) & less)
    return [less.choose(x, y) for x, y in pairs], [less.choose(y, x) for x, y in pairs]


def schedule_sort(part: Part, target: Target, variant: Variant) -> Bitonic:
    length = max(power_of_two_above(part.axes.term.extent), HELD)
    size = min(
        variant.team(target, GROUP),
        power_of_two_above(typical(part.axes.row.extent)) * length // HELD,
    )
    return Bitonic(part, size, length, max(size * HELD // length, 1))
