"""Reads runs of narrow elements as their bits, several to a word, for tiles that stay narrow.

A run that lies in memory as it is wanted takes one load, and is never converted. Where a view scatters it,
or padding cuts through it, it is halved until its parts are regular, at worst down to single elements.
"""

from collections.abc import Sequence

import numpy as np

from gingham.base.dtypes import U32, DType, bits
from gingham.graph.access import operand_positions
from gingham.graph.index import ZERO, Index
from gingham.graph.nodes import Elementwise, Gather, Node, Parameter, View
from gingham.kernels.builder import Value, for_all_lanes, lane, lane_of
from gingham.kernels.elements import Elements
from gingham.kernels.formats import encode


def words_in(count: int, dtype: DType) -> int:
    return max(count * dtype.itemsize // 4, 1)


def joined(runs: Sequence[Value], count: int, dtype: DType) -> Value:
    """Runs of `count` elements each, as one."""
    k, width = runs[0].k, count * bits(dtype)
    if len(runs) == 1:
        return runs[0]
    if width >= 32:
        return k.pack([run.lane(n) for run in runs for n in range(width // 32)])
    pairs = [low | high << width for low, high in zip(runs[::2], runs[1::2], strict=True)]
    return joined(pairs, 2 * count, dtype)


def packed(elements: Elements, node: Node, position: Index, count: int) -> Value:
    """The `count` elements at `position`, which may mention `lane(count)`. The first is lowest."""
    k, dtype, variable = elements.k, node.dtype, lane_of(position)
    match node.op:
        case _ if node.is_literal:
            word = np.resize(node.values.view(f"u{dtype.itemsize}"), 4 // dtype.itemsize).view(U32)
            pattern = k.literal(int(word[0]) & (1 << min(count * bits(dtype), 32)) - 1, U32)
            return k.variable(pattern, words_in(count, dtype))
        case Parameter() if count == 1:
            return k.load(elements.buffers[node], position).bitcast(U32) & (1 << bits(dtype)) - 1
        case Parameter() if variable and count * dtype.itemsize >= 4:
            first = position - variable.index
            if position.stride(variable) == 1 and first.is_multiple_of(count):
                return k.load_words(elements.buffers[node], first, words_in(count, dtype))
        case View(pieces):
            tests = [[for_all_lanes(node.at(x, position)) for x in y.conditions] for y in pieces]
            if not any(lane_of(x) for conditions in tests for x in conditions):
                options = zip(node.operands, operand_positions(node, position), tests, strict=True)
                return _first_that_applies(elements, list(options), count)
        case Gather(address, starts) if all(x.size == 1 for x in node.operands[1:]):
            (place,) = elements.moved(node.at(address, position), starts, node.operands[1:], ZERO)
            return packed(elements, node.operands[0], place, count)
    if count == 1 or (count <= 4 and isinstance(node.op, Elementwise)):
        codes = encode(elements.at(node, position), dtype).bitcast(U32) & (1 << bits(dtype)) - 1
        return joined([codes.lane(n) for n in range(count)], 1, dtype)
    half = count // 2
    places = (position.substitute({lane(count): lane(half).index + x}) for x in (0, half))
    return joined([packed(elements, node, x, half) for x in places], half, dtype)


def _first_that_applies(
    elements: Elements, options: Sequence[tuple[Node, Index, list[Index]]], count: int
) -> Value:
    k, possible = elements.k, [x for x in options if all(test.may_hold for test in x[2])]
    (node, position, tests), *rest = possible
    if not rest or (holds := k.holds(tests)) is None:
        return packed(elements, node, position, count)
    result = k.variable(k.literal(0, U32), words_in(count, node.dtype))
    with k.when(holds):
        result.set(packed(elements, node, position, count))
    with k.otherwise():
        result.set(_first_that_applies(elements, rest, count))
    return result
