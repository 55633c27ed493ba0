"""Local rewrites, constant folding and merging of equal nodes. None changes a NaN or an infinity.

Nodes are visited once, operands first. Each gets the first rewrite for its kind that applies, and what
that makes is simplified in turn. A table by operation and operands then merges equal nodes, so that a
rewrite can compare operands by identity.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from gingham.base.dtypes import BF16, BOOL, F16, F32, extremes, is_float, is_integer, widened
from gingham.base.target import LARGEST_32_BIT
from gingham.graph.index import ZERO, Index, rejoin_digits
from gingham.graph.nodes import (
    Barrier,
    Case,
    Constant,
    ContractScores,
    Elementwise,
    Gather,
    Graph,
    Iota,
    Node,
    Piece,
    Reduce,
    View,
    While,
    constant,
    view,
    with_regions,
)  # fmt: skip
from gingham.graph.sizes import minimum, typical
from gingham.reference.interpreter import fold

Rewrite = Callable[[Node], Node | None]
REWRITES: dict[type, list[Rewrite]] = defaultdict(list)
LARGEST_FOLDED = 1024


def rewrites(*kinds: type) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        for kind in kinds:
            REWRITES[kind].append(rewrite)
        return rewrite

    return register


def simplify(graph: Graph, known: Mapping[Node, Node] | None = None) -> Graph:
    """`known` gives constants for some of the parameters."""
    unique: dict[tuple[object, ...], Node] = {}
    finished: set[Node] = set(graph.parameters)

    def simplified(node: Node, operands: list[Node]) -> Node:
        key = (node.op, node.dtype, node.size, *operands)
        if key not in unique:
            node = node.changed(operands=operands)
            rewritten = next(filter(None, (r(node) for r in REWRITES[type(node.op)])), None)
            unique[key] = settled(rewritten) if rewritten else node
            finished.add(unique[key])
        return unique[key]

    def settled(node: Node) -> Node:
        return node if node in finished else simplified(node, [settled(x) for x in node.operands])

    given = {parameter: settled(value) for parameter, value in (known or {}).items()}
    return _reuse_rectifiers(graph.rebuilt(simplified, given))


def drop_barriers(graph: Graph) -> Graph:
    """Once nothing more will be merged."""
    if not any(isinstance(node.op, Barrier) or node.regions for node in graph.nodes):
        return graph

    def rebuild(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Barrier):
            return operands[0]
        return node.changed(with_regions(node.op, drop_barriers), operands)

    return graph.rebuilt(rebuild)


def literal(node: Node) -> float | None:
    return node.values[0].item() if node.is_literal else None


def _spread(source: Node, like: Node) -> Node:
    """An operand of an elementwise node, in that node's place."""
    return source if source.size == like.size else view(source, ZERO, like.size, like.location)


@rewrites(Elementwise, View, Gather, Iota, Reduce)
def fold_constants(node: Node) -> Node | None:
    """Broadcasts and iotas stay as they are: kernels compute them for less than a load."""
    if not node.size:
        return constant(np.empty(0, node.dtype), node.location)
    if not all(isinstance(x.op, Constant) for x in node.operands) or node.is_symbolic:
        return None
    if node.size == 1 or (node.size <= LARGEST_FOLDED and any(x.size > 1 for x in node.operands)):
        return constant(fold(node), node.location)
    return None


@rewrites(View)
def drop_settled_conditions(node: Node) -> Node | None:
    """A condition that always holds goes, and so does a piece that is never reached."""
    assert isinstance(node.op, View)
    pieces, operands = [], []
    for piece, operand in zip(node.op.pieces, node.operands, strict=True):
        if all(condition.may_hold for condition in piece.conditions):
            pieces.append(Piece(piece.address, tuple(c for c in piece.conditions if not c.holds)))
            operands.append(operand)
            if not pieces[-1].conditions:
                break
    return None if tuple(pieces) == node.op.pieces else node.changed(View(tuple(pieces)), operands)


@rewrites(View)
def compose_views(node: Node) -> Node | None:
    """A view of a plain view is one view."""
    assert isinstance(node.op, View)
    if all(operand.plain_address is None for operand in node.operands):
        return None
    pieces, operands = list(node.op.pieces), list(node.operands)
    for number, (piece, operand) in enumerate(zip(pieces, operands, strict=True)):
        if operand.plain_address is not None:
            pieces[number] = piece._replace(
                address=operand.at(operand.plain_address, piece.address)
            )
            operands[number] = operand.operands[0]
    return node.changed(View(tuple(pieces)), operands)


@rewrites(View)
def drop_plain_view(node: Node) -> Node | None:
    """A view that moves nothing is its operand, and a view of an iota is another iota."""
    if (address := node.plain_address) is None:
        return None
    (source,) = node.operands
    if isinstance(source.op, Iota):
        return node.changed(Iota(source.at(source.op.value, address)), [])
    return source if view(source, address, node.size) is source else None


@rewrites(Gather)
def fix_constant_starts(node: Node) -> Node | None:
    """A start that is a constant joins the address. With no starts left, a gather is a view."""
    assert isinstance(node.op, Gather)
    starts = dict(zip(node.op.starts, node.operands[1:], strict=True))
    fixed = {
        start: ZERO + minimum(max(int(x.values[0]), 0), start.high)
        for start, x in starts.items()
        if x.is_literal
    }
    address, rest = node.op.address.substitute(fixed), [s for s in starts if s not in fixed]
    if not rest:
        return view(node.operands[0], address, node.size, node.location)
    operands = [node.operands[0], *(starts[start] for start in rest)]
    return node.changed(Gather(address, tuple(rest)), operands) if fixed else None


@rewrites(Elementwise)
def compute_scalars_once(node: Node) -> Node | None:
    """Broadcast scalars become scalar operands, and an operation on only those is done once."""
    operands = [
        x.operands[0] if x.plain_address is not None and x.operands[0].size == 1 else x
        for x in node.operands
    ]
    if node.size not in (0, 1) and all(x.size == 1 for x in operands):
        return _spread(Node(node.op, operands, node.dtype, 1, node.location), node)
    return node.changed(operands=operands) if tuple(operands) != node.operands else None


@rewrites(Elementwise)
def drop_neutral_operand(node: Node) -> Node | None:
    """x*1 and x/1 are x. So is x+0 for integers; for floats it would turn -0 into +0."""
    assert isinstance(node.op, Elementwise)
    name = node.op.name
    neutral = 1 if name in ("multiply", "divide", "power") else None
    if name in ("add", "or", "xor") and not is_float(node.dtype):
        neutral = 0
    if neutral is not None:
        a, b = node.operands
        if literal(b) == neutral:
            return _spread(a, node)
        if literal(a) == neutral and name not in ("divide", "power"):
            return _spread(b, node)
    return None


@rewrites(Elementwise)
def select_by_constant(node: Node) -> Node | None:
    if node.op == Elementwise("select") and node.operands[0].is_literal:
        return _spread(node.operands[1 if literal(node.operands[0]) else 2], node)
    return None


@rewrites(Elementwise)
def widen_bytes_at_once(node: Node) -> Node | None:
    """A half holds every integer of eight bits, so quantised weights need not be rounded on their way."""
    chain = [node]
    while chain[-1].op == Elementwise("convert"):
        chain.append(chain[-1].operands[0])
    types = [x.dtype for x in chain]
    if len(chain) < 3 or types[0] != F32 or types[1] not in (F16, BF16):
        return None
    is_byte = (
        types[-1].itemsize == 1
        and all(map(is_integer, types[2:]))
        and types[2:-1] in ([], [widened(types[-1])])
    )
    return node.changed(operands=[chain[2]]) if is_byte else None


@rewrites(Elementwise)
def round_before_turning(node: Node) -> Node | None:
    """Attention's result is stored as its kernel makes it, and whoever reads it follows the view."""
    turned = node.operands[0]
    if node.op != Elementwise("convert") or turned.plain_address is None:
        return None
    (total,) = turned.operands
    if not isinstance(total.op, ContractScores) or total.size != node.size:
        return None
    return node.changed(turned.op, [node.changed(operands=[total])])


@rewrites(Elementwise)
def square_by_multiplying(node: Node) -> Node | None:
    if node.op == Elementwise("power") and literal(node.operands[1]) == 2:
        return node.changed(Elementwise("multiply"), [node.operands[0]] * 2)
    return None


@rewrites(Elementwise)
def absorb_into_iota(node: Node) -> Node | None:
    """Integer arithmetic on positions is index algebra, as long as nothing wraps.

    Random-number counters are built this way in 64 bits, which then disappear.
    """
    assert isinstance(node.op, Elementwise)
    if node.dtype.kind not in "iu" or not any(isinstance(x.op, Iota) for x in node.operands):
        return None
    values = [_as_index(x) for x in node.operands]
    result = None
    match node.op.name, values:
        case "convert", [Index() as a]:
            result = a
        case "add", [Index() as a, Index() as b]:
            result = rejoin_digits(a + b)
        case "multiply", [Index() as a, Index() as b] if not (a.terms and b.terms):
            result = b * a.offset if b.terms else a * b.offset
        case "shift_right_logical", [Index() as a, Index() as b] if (
            not (b.terms or b.is_symbolic) and b.offset < 64
        ):
            result = a // (1 << b.offset)
    if result is None or result.high > extremes(node.dtype)[1]:
        return None
    if (result.terms or result.is_symbolic) and result.high > max(
        typical(node.size), LARGEST_32_BIT
    ):
        return None  # The kernel would need 64-bit addresses for its sake.
    if not (result.terms or result.is_symbolic):
        return _spread(constant(np.array(result.offset, node.dtype), node.location), node)
    return node.changed(Iota(result), [])


def _as_index(node: Node) -> Index | None:
    if node.dtype.kind not in "iu":
        return None
    value = ZERO + int(node.values[0]) if node.is_literal else getattr(node.op, "value", None)
    fits = isinstance(value, Index) and 0 <= value.low and value.high <= np.iinfo(node.dtype).max
    return value if fits else None


class _Simplified(Graph):
    """A region that has been through `simplify`."""


@rewrites(While, Case)
def simplify_regions(node: Node) -> Node | None:
    """Captured constants move inside, and a loop that only counts learns its number of trips."""
    if isinstance(node.regions[0], _Simplified):
        return None
    carried = len(node.op.body.results) if isinstance(node.op, While) else 0
    outside = node.operands if isinstance(node.op, While) else node.operands[1:]
    regions = []
    for region in node.regions:
        captured = zip(region.parameters[carried:], outside[carried:], strict=True)
        region = simplify(region, {p: x for p, x in captured if _is_uniform_constant(x)})
        regions.append(_Simplified(region.parameters, region.results))
    if isinstance(node.op, Case):
        return node.changed(Case(tuple(regions)))
    return node.changed(While(regions[0], regions[1], _trips(regions[0], regions[1], outside)))


def _is_uniform_constant(node: Node) -> bool:
    return node.is_literal or (node.plain_address is not None and node.operands[0].is_literal)


def _trips(condition: Graph, body: Graph, initial: tuple[Node, ...]) -> int | None:
    test, *effects = condition.results
    if not set(effects) <= set(condition.parameters):
        return None
    if (
        test.op != Elementwise("lt")
        or test.operands[0] not in condition.parameters[: len(body.results)]
    ):
        return None
    counter, limit = test.operands
    number = condition.parameters.index(counter)
    advance = body.results[number]
    if counter.dtype.kind not in "iu" or advance.op != Elementwise("add"):
        return None
    start, stop, step = map(literal, (initial[number], limit, advance.operands[1]))
    if isinstance(limit.op, Iota) and limit.size == 1:
        stop = limit.op.value.offset
    if (
        start is None
        or stop is None
        or step != 1
        or advance.operands[0] is not body.parameters[number]
    ):
        return None
    return max(cast(int, stop - start), 0)


def _reuse_rectifiers(graph: Graph) -> Graph:
    """0 < x is 0 < max(x, 0), also for NaN. A ReLU's gradient then keeps only the ReLU's output."""

    def rectified(node: Node) -> Node | None:
        is_relu = node.op == Elementwise("maximum") and literal(node.operands[1]) == 0
        return node.operands[0] if is_relu and node.dtype != BOOL else None

    rectifiers: dict[Node, Node] = {}
    if not any(map(rectified, graph.nodes)):
        return graph

    def rebuild(node: Node, operands: list[Node]) -> Node:
        if node.op == Elementwise("lt") and literal(operands[0]) == 0:
            operands[1] = rectifiers.get(operands[1], operands[1])
        node = node.changed(operands=operands)
        if source := rectified(node):
            rectifiers[source] = node
        return node

    return graph.rebuilt(rebuild)
