"""Reductions over axes, and running totals.

A device is fastest when it may take a row's terms in any order. That is left to it only where the
order hardly matters: sums, extremes, bitwise operations and argmax. A product can overflow in one
order and not in another, and nothing is known of a user's own combiner. Those become a tree of short
runs of neighbours, each taken first to last, so that they have one right answer on every device.
"""

import functools
import math
from collections.abc import Callable, Sequence

from gingham.base.dtypes import I32, DType, extremes, is_float, is_integer, widened
from gingham.base.errors import UnsupportedError
from gingham.base.target import ceil_div
from gingham.graph.nodes import Constant, Elementwise, Graph, Node, Parameter, Reduce, ancestors
from gingham.graph.sizes import bounded, surely_at_most, typical
from gingham.graph.tensor import Function, Tensor, apply, iota, scalar, where

Comparison = Callable[[Tensor, Tensor], Tensor]
SCAN_BLOCK, WIDE_SCAN_BLOCK, SHORT_SCAN = 16, 64, 1 << 14
"""Wide blocks take more work and fewer launches, which suits the counts in a short sort."""
ORDERED_UP_TO = 64
"""So few terms are one run, as pooling's tie-breaking expects."""
TREE_RADIX = 32


def trace_combiner(function: Function, dtypes: Sequence[DType]) -> Graph:
    """The scalar graph of function(*accumulated, *new)."""
    parameters = [Node(Parameter(n), (), dtype, 1) for n, dtype in enumerate([*dtypes, *dtypes])]
    graph = Graph(parameters, [x.node for x in function(*(Tensor(p, ()) for p in parameters))])
    for node in graph.nodes:
        if node not in parameters and not isinstance(node.op, Elementwise | Constant):
            raise UnsupportedError(
                "its combining function may use only elementwise operations on its own "
                "arguments. Compute anything else beforehand, or use lax.scan"
            )
    return graph


def separated(function: Function, dtypes: Sequence[DType]) -> list[Function] | None:
    """A combiner for each operand, if no operand's result depends on another operand."""
    graph, count = trace_combiner(function, dtypes), len(dtypes)
    for number, result in enumerate(graph.results):
        if set(ancestors([result])) & (
            set(graph.parameters) - set(graph.parameters[number::count])
        ):
            return None

    def alone(number: int, a: Tensor, b: Tensor) -> list[Tensor]:
        unused = [scalar(0, dtype) for dtype in dtypes]
        before, after = unused[:number], unused[number + 1 :]
        return [function(*before, a, *after, *before, b, *after)[number]]

    return [functools.partial(alone, number) for number in range(count)]


def monoid(name: str) -> Function:
    return lambda a, b: [apply(name, a, b)]


def identity(name: str, dtype: DType) -> float:
    lowest, highest = extremes(dtype)
    all_ones = -1 if dtype.kind == "i" else highest
    return {"multiply": 1, "maximum": lowest, "minimum": highest, "and": all_ones}.get(name, 0)


def reduce_with(name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction by one associative operation. Narrow floats accumulate in float32."""
    wide = x.astype(widened(x.dtype)) if is_float(x.dtype) else x
    start = scalar(identity(name, wide.dtype), wide.dtype)
    if name == "multiply" and is_float(x.dtype):
        return _in_order([wide], [start], axes, monoid(name))[0].astype(x.dtype)
    return _reduce([wide], [start], axes, monoid(name), ordered=False)[0].astype(x.dtype)


def kept(total: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A reduction of x, with an extent of 1 on its axes."""
    return total.reshape(*(1 if axis in axes else n for axis, n in enumerate(x.shape)))


def total(x: Tensor, axes: Sequence[int], name: str = "add") -> Tensor:
    return kept(reduce_with(name, x, axes), x, axes)


def average(x: Tensor, axes: Sequence[int]) -> Tensor:
    return total(x, axes) / math.prod(x.extents(axes))


def reduce(
    operands: Sequence[Tensor],
    initial: Sequence[Tensor],
    axes: Sequence[int],
    function: Function,
    ordered: bool = False,
) -> list[Tensor]:
    first = operands[0]
    dtypes = [x.dtype for x in operands]
    if len(operands) > 1 and (functions := separated(function, dtypes)):
        singles = zip(operands, initial, functions, strict=True)
        return [reduce([x], [start], axes, alone, ordered)[0] for x, start, alone in singles]
    combiner = trace_combiner(function, dtypes)
    if name := combiner.monoid:
        return [with_initial(name, reduce_with(name, first, axes), initial[0])]
    if ordered or surely_at_most(math.prod(first.extents(axes)), TREE_RADIX):
        return _reduce(operands, initial, axes, function, ordered=True)
    for beats in (Tensor.__gt__, Tensor.__lt__) if len(operands) == 2 else ():
        if combiner == trace_combiner(functools.partial(_argmax_of_jax, beats), dtypes):
            either_way = functools.partial(_commutative_argmax, beats)
            return _reduce(operands, initial, axes, either_way, ordered=False)
    return _in_order(operands, initial, axes, function)


def argmax(x: Tensor) -> Tensor:
    """Along the last axis: the first NaN, or else the first of the greatest."""
    places, initial = iota(x.shape, -1), [scalar(extremes(x.dtype)[0], x.dtype), scalar(0, I32)]
    either_way = functools.partial(_commutative_argmax, Tensor.__gt__)
    return _reduce([x, places], initial, [x.rank - 1], either_way, ordered=False)[1]


def _argmax_of_jax(beats: Comparison, a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
    """Of two NaNs it keeps the left one, so it finds the first only if terms come in order."""
    wins = beats(a, b) | a.ne(a)
    return [where(wins, a, b), where(wins | (a.eq(b) & (i < j)), i, j)]


def _commutative_argmax(
    beats: Comparison, a: Tensor, i: Tensor, b: Tensor, j: Tensor
) -> list[Tensor]:
    earlier, b_is_number = i < j, b.eq(b)
    wins = beats(a, b) | (a.eq(b) & earlier) | (a.ne(a) & (b_is_number | earlier))
    return [where(wins, a, b), where(wins, i, j)]


def _in_order(
    operands: Sequence[Tensor], initial: Sequence[Tensor], axes: Sequence[int], function: Function
) -> list[Tensor]:
    first = operands[0]
    kept = first.other_axes(*axes)
    shape, length = first.extents(kept), math.prod(first.extents(axes))
    if bounded(length, ORDERED_UP_TO) or not first.size:
        return _reduce(operands, initial, axes, function, ordered=True)
    runs = [
        x.transpose(*kept, *sorted(axes))
        .reshape(*shape, length)
        .pad_axis(-1, 0, -length % TREE_RADIX, fill)
        .reshape(*shape, ceil_div(length, TREE_RADIX), TREE_RADIX)
        for x, fill in zip(operands, initial, strict=True)
    ]
    totals = _reduce(runs, initial, [len(shape) + 1], function, ordered=True)
    return _in_order(totals, initial, [len(shape)], function)


def with_initial(name: str, total: Tensor, initial: Tensor) -> Tensor:
    """Parallel sums start from the identity many times over, so any other start is added once."""
    is_identity = initial.node.is_literal and initial.node.values[0] == identity(name, total.dtype)
    return total if is_identity else apply(name, initial, total)


def _reduce(
    operands: Sequence[Tensor],
    initial: Sequence[Tensor],
    axes: Sequence[int],
    function: Function,
    ordered: bool,
) -> list[Tensor]:
    first = operands[0]
    kept = first.other_axes(*axes)
    shape, length = first.extents(kept), math.prod(first.extents(axes))
    if not first.size:
        return [x.broadcast(shape) for x in initial]
    if length == 1:
        terms = [x.reshape(*shape) for x in operands]
        return list(function(*(x.broadcast(shape) for x in initial), *terms)) if ordered else terms
    combiner = trace_combiner(function, [x.dtype for x in operands])
    inputs = [x.transpose(*kept, *sorted(axes)).node for x in operands] + [x.node for x in initial]
    return [
        Tensor(Node(Reduce(length, combiner, n, ordered), inputs, x.dtype, x.size // length), shape)
        for n, x in enumerate(operands)
    ]


def running_totals(
    operands: Sequence[Tensor], identities: Sequence[Tensor], function: Function
) -> list[Tensor]:
    """The inclusive scan along the last axis, in linear work.

    Each block is scanned alone, and is then offset by the scan of the earlier blocks' totals.
    """
    *batch, length = operands[0].shape
    last = [len(batch) + 1]
    is_short = typical(operands[0].size) <= SHORT_SCAN and is_integer(operands[0].dtype)
    block = WIDE_SCAN_BLOCK if is_short else SCAN_BLOCK

    def padded(tensors: Sequence[Tensor], before: int, after: int) -> list[Tensor]:
        return [
            x.pad_axis(-1, before, after, fill) for x, fill in zip(tensors, identities, strict=True)
        ]

    if bounded(length, block):
        shape = (*batch, length, length)
        is_due, axes = iota(shape, -1) <= iota(shape, -2), [*range(len(batch)), *last]
        prefixes = [
            where(is_due, x.broadcast(shape, axes), fill)
            for x, fill in zip(operands, identities, strict=True)
        ]
        return reduce(prefixes, identities, last, function)
    count = ceil_div(length, block)
    blocks = [x.reshape(*batch, count, block) for x in padded(operands, 0, -length % block)]
    block_totals = running_totals(reduce(blocks, identities, last, function), identities, function)
    earlier = [
        x.reshape(*batch, count, 1).broadcast(blocks[0].shape) for x in padded(block_totals, 1, -1)
    ]
    totals = function(*earlier, *running_totals(blocks, identities, function))
    return [x.reshape(*batch, count * block).slice_axis(-1, slice(length)) for x in totals]
