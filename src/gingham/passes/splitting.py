"""Gives float32 products to the matrix units, where the framework allows TF32 and the units are fast enough.

A float32 is nearly the sum of two bfloat16: its **high** part, to which it rounds, and the **low** part that
is left.

    a * b  is about  high(a) * high(b) + high(a) * low(b) + low(a) * high(b)

So a product of such parts with three times the terms stands in (Henry, Tang and Heinecke, 2019). The parts
miss each factor by at most 2^-16 of it, and the term that is left out is no larger. A term is thus off by less
than 2^-14, where TF32's is off by 2^-10. All nodes are ordinary ones, so the checks hold each kernel to its
usual bound.

An infinity's high part is 1 with its sign. It then meets only the other factor's high part, as an infinity
must.
"""

import dataclasses
import functools
import math

from gingham.base.dtypes import BF16, F32, float_info
from gingham.base.target import Target
from gingham.graph.index import flatten, unflatten
from gingham.graph.nodes import (
    Contract,
    Graph,
    Node,
    Piece,
    View,
    ancestors,
    element,
    view,
    with_regions,
)
from gingham.graph.sizes import gcd, typical
from gingham.graph.tensor import Tensor, apply, iota, scalar, where
from gingham.passes.simplify import simplify
from gingham.passes.tiles import typical_product

PARTS = 3
RUN, SHORTEST_RUN = 64, 32
"""Terms whose three parts follow each other, so that a high part is still in the cache for its second use."""
FEWEST_LINES = 32
TERMS_FOR_AN_ELEMENT, TERMS_FOR_THE_LAUNCHES = 200, 3e8
"""What a product must have, to make up for splitting its factors."""


def split_products(graph: Graph, target: Target) -> Graph:
    is_possible = target.unit.splits_float32 and target.dialect.unit_for(BF16.name)
    return simplify(_rewritten(graph)) if is_possible and _has_any(graph) else graph


def _has_any(graph: Graph) -> bool:
    return any(_gains(x) or any(map(_has_any, x.regions)) for x in graph.nodes)


def _rewritten(graph: Graph) -> Graph:
    @functools.cache
    def planes(node: Node) -> Node:
        """All its high parts, and then all its low ones. They are made before any view spreads them."""
        if not _is_seen_through(node):
            return _parts(Tensor(node, (node.size,))).node
        assert isinstance(node.op, View)
        (source, *zeros), (first, *others) = node.operands, node.op.pieces
        plane, place = unflatten(element(2 * node.size).index, (2, node.size))
        address = plane * source.size + node.at(first.address, place)
        piece = Piece(address, tuple(node.at(x, place) for x in first.conditions))
        operands = [planes(source), *(scalar(0, BF16).node for _ in zeros)]
        return Node(View((piece, *others)), operands, BF16, 2 * node.size)

    def rebuild(node: Node, operands: list[Node]) -> Node:
        if not (isinstance(op := node.op, Contract) and _gains(node)):
            return node.changed(with_regions(node.op, _rewritten), operands)
        sides = [_tripled(planes(x), op.length, n) for n, x in enumerate(operands)]
        for made in ancestors(sides, lambda x: x.location is not None):
            made.location = node.location
        return node.changed(dataclasses.replace(op, length=PARTS * op.length), sides)

    return graph.rebuilt(rebuild)


def _is_seen_through(node: Node) -> bool:
    """A view of one array, and perhaps of zeros around it."""
    if not isinstance(node.op, View) or len(node.operands) > 2:
        return False
    return all(x.is_literal and x.values[0] == 0 for x in node.operands[1:])


def _source(node: Node) -> Node:
    return _source(node.operands[0]) if _is_seen_through(node) else node


def _gains(node: Node) -> bool:
    if not (type(op := node.op) is Contract and op.allows_tf32 and node.operands[0].dtype == F32):
        return False
    op, elements = typical_product(op), sum(typical(_source(x).size) for x in node.operands)
    needed = TERMS_FOR_AN_ELEMENT * elements + TERMS_FOR_THE_LAUNCHES
    terms = typical(node.size) * op.length
    return min(op.rows, op.columns, op.length) >= FEWEST_LINES and terms >= needed


def _parts(x: Tensor) -> Tensor:
    """Both planes are one map, or the high parts would be stored twice."""
    x, largest = x.broadcast((2, x.size), [1]), float(float_info(BF16).max)
    within = apply("minimum", apply("maximum", x, -largest), largest)
    high = where(abs(x) < math.inf, within, apply("sign", x)).astype(BF16)
    return where(iota(x.shape, 0).eq(0), high, (x - high.astype(F32)).astype(BF16))


def _tripled(planes: Node, length: int, side: int) -> Node:
    """The left operand takes high, high and low, and the right one high, low and high."""
    size, run = planes.size // 2, gcd(length, RUN)
    run = run if run >= SHORTEST_RUN else length
    runs, part, term = unflatten(element(PARTS * size).index, (size // run, PARTS, run))
    plane = part % 2 if side else part // 2
    return view(planes, flatten([plane, runs, term], (2, size // run, run)), PARTS * size)
