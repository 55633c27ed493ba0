"""Reductions over axes, and running totals."""

import math
from collections.abc import Sequence

from gingham.base.dtypes import BOOL, DType, extremes, is_float, widened
from gingham.base.errors import UnsupportedError
from gingham.base.target import ceil_div
from gingham.graph.nodes import Constant, Elementwise, Graph, Node, Parameter, Reduce
from gingham.graph.tensor import Function, Tensor, apply, coordinates, full, scalar

SCAN_BLOCK = 16
ORDERED_UP_TO = 64
"""Arbitrary combiners over so few terms keep their order, as pooling's tie-breaking expects."""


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
    return _reduce([wide], [start], axes, monoid(name), ordered=False)[0].astype(x.dtype)


def reduce(
    operands: Sequence[Tensor],
    initial: Sequence[Tensor],
    axes: Sequence[int],
    function: Function,
    ordered: bool = False,
) -> list[Tensor]:
    first = operands[0]
    if name := trace_combiner(function, [x.dtype for x in operands]).monoid:
        return [with_initial(name, reduce_with(name, first, axes), initial[0])]
    short = math.prod(first.extents(axes)) <= ORDERED_UP_TO
    return _reduce(operands, initial, axes, function, ordered or short)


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


def running_total(name: str, x: Tensor) -> Tensor:
    """The inclusive scan along the last axis, in linear work.

    Each block is scanned alone, and is then offset by the scan of the earlier blocks' totals.
    """
    *batch, length = x.shape
    if not x.size:
        return full(x.shape, 0, x.dtype)
    if is_float(x.dtype) and x.dtype != widened(x.dtype):
        return running_total(name, x.astype(widened(x.dtype))).astype(x.dtype)
    fill = bool(identity(name, BOOL)) if x.dtype == BOOL else identity(name, x.dtype)
    if length <= SCAN_BLOCK:
        shape = (*x.shape, length)
        *outer, end, back = coordinates(shape)
        prefixes = x.pad_axis(-1, length - 1, 0, fill).read_at(shape, [*outer, end + back])
        return reduce_with(name, prefixes, [x.rank])
    count = ceil_div(length, SCAN_BLOCK)
    blocks = x.pad_axis(-1, 0, count * SCAN_BLOCK - length, fill).reshape(*batch, count, SCAN_BLOCK)
    earlier = running_total(name, reduce_with(name, blocks, [x.rank])).pad_axis(-1, 1, -1, fill)
    totals = apply(name, earlier.reshape(*batch, count, 1), running_total(name, blocks))
    return totals.reshape(*batch, count * SCAN_BLOCK).slice_axis(-1, range(length))
