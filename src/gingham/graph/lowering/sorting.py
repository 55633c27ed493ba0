"""A stable sort along the last axis, for any comparator.

Nearly every comparator compares keys: a function of each element alone, or several such in turn. Those keys
are read off its graph and handed to the radix sort. Any other comparator gets a sorting network.
"""

from collections.abc import Sequence

import numpy as np

from gingham.base.dtypes import I32, is_float
from gingham.base.target import power_of_two_above
from gingham.graph.lowering.control import repeat
from gingham.graph.lowering.indexing import dynamic_slice, take_along
from gingham.graph.lowering.numerics import total_order_key
from gingham.graph.lowering.radix import Key, order_by
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.nodes import Constant, Elementwise, Graph, Node, Parameter, ancestors
from gingham.graph.sizes import bounded
from gingham.graph.tensor import Function, Tensor, apply, constant, iota, where

FEW_PAIRS, MOST_PAIRS = 1 << 14, 1 << 22
"""Up to here, comparing every pair in two launches beats a radix sort, and a sorting network."""


def sort(operands: Sequence[Tensor], less: Function, kept: int | None = None) -> list[Tensor]:
    """`less` takes each operand's two candidates in turn, as StableHLO's comparators do.

    Only the first `kept` of each row are wanted, if that is given.
    """
    first = operands[0]
    kept = first.shape[-1] if kept is None else kept
    if not first.size or first.shape[-1] == 1 or not kept:
        return [x.slice_axis(-1, slice(kept)) for x in operands]
    pairs = first.size * first.shape[-1]
    if not bounded(pairs, FEW_PAIRS) and (keys := _keys(operands, less)):
        order = order_by(keys, kept)
    else:
        order = (_by_counting if pairs <= MOST_PAIRS else _by_network)(operands, less)
    return [take_along(x, order.slice_axis(-1, slice(kept)), -1) for x in operands]


def top_k(x: Tensor, count: int) -> list[Tensor]:
    """The greatest values, and where they are."""

    def greater(a: Tensor, b: Tensor, *_: Tensor) -> list[Tensor]:
        a, b = (total_order_key(y) if is_float(y.dtype) else y for y in (a, b))
        return [a > b]

    return sort([x, iota(x.shape, -1)], greater, count)


def _keys(operands: Sequence[Tensor], less: Function) -> list[Key] | None:
    """If `less` is `f(a) < f(b) or (f(a) == f(b) and ...)`, each f of the operands."""
    parameters = [
        Node(Parameter(n), (), operands[n // 2].dtype, 1) for n in range(2 * len(operands))
    ]
    test = less(*(Tensor(x, ()) for x in parameters))[0].node
    for node in ancestors([test]):
        if not (
            node in parameters or (isinstance(node.op, Elementwise | Constant) and node.size == 1)
        ):
            return None

    def form(node: Node) -> tuple[set[int], Graph]:
        """Which candidates it reads, and what it does with one."""
        graph = Graph(parameters, [node])
        sides = {n % 2 for n, x in enumerate(parameters) if x in graph.nodes}
        firsts = {x: parameters[n - n % 2] for n, x in enumerate(parameters)}
        return sides, Graph(parameters, graph.inlined(firsts))

    def compared(node: Node, name: str) -> tuple[Graph, bool] | None:
        """The key that it compares so, and whether it takes the second candidate's first."""
        if node.op != Elementwise(name):
            return None
        (left, key), (right, other) = map(form, node.operands)
        is_mirrored = key == other and (left, right) in (({0}, {1}), ({1}, {0}))
        return (key, left == {1}) if is_mirrored else None

    keys = []
    while True:
        strict, tie = test.operands if test.op == Elementwise("or") else (test, None)
        if not (found := compared(strict, "lt")):
            return None
        key, descending = found
        keys.append(Key.of(_applied(key, operands), descending))
        if tie is None:
            return keys
        equal = compared(tie.operands[0], "eq") if tie.op == Elementwise("and") else None
        if not equal or equal[0] != key:
            return None
        test = tie.operands[1]


def _applied(key: Graph, operands: Sequence[Tensor]) -> Tensor:
    values = {x: operands[n // 2] for n, x in enumerate(key.parameters)}
    for node in key.nodes:
        if isinstance(node.op, Elementwise):
            values[node] = apply(
                node.op.name, *(values[x] for x in node.operands), dtype=node.dtype
            )
        elif node.is_literal:
            values[node] = Tensor(node, ())
    return values[key.results[0]]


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
