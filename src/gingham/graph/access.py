"""Follows an element back through views and elementwise nodes to the memory that it reads.

Most nodes are never stored, so a pass cannot tell from a node's operands which arrays a kernel will
touch, or how far apart neighbouring reads lie. It asks for the **footprint**: the stored arrays
that it ends at, with addresses.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gingham.graph.index import Index, unflatten
from gingham.graph.nodes import Copy, Elementwise, Gather, Iota, Node, Scores, View, ancestors
from gingham.graph.sizes import signed_typical


class Access(NamedTuple):
    node: Node
    address: Index
    direct: bool
    """No condition and no data decides the address."""


@dataclass
class Footprint:
    accesses: list[Access] = field(default_factory=list)
    conditions: list[Index] = field(default_factory=list)
    """What decides between a view's pieces."""
    starts: list[Index] = field(default_factory=list)
    """Where a gather's starts are read."""
    numbers: list[Index] = field(default_factory=list)
    """The values of iotas."""
    computed: list[Node] = field(default_factory=list)

    @property
    def indices(self) -> list[Index]:
        return [*(x.address for x in self.accesses), *self.conditions, *self.starts, *self.numbers]


def is_lazy(node: Node) -> bool:
    """It can be computed wherever it is read, one element at a time."""
    return isinstance(node.op, Elementwise | View | Gather | Iota | Copy | Scores)


def only_moves(node: Node) -> bool:
    """It is a view or a widening, which is better done at each load than stored."""
    widens = (
        node.op == Elementwise("convert") and node.operands[0].dtype.itemsize < node.dtype.itemsize
    )
    return widens or isinstance(node.op, View)


def operand_positions(node: Node, position: Index) -> list[Index]:
    """Where each operand of a lazy node is read, for the element at `position`. Scores read on from there."""
    if isinstance(node.op, View):
        return [node.at(piece.address, position) for piece in node.op.pieces]
    if isinstance(op := node.op, Scores):
        batch, row, column = unflatten(position, (op.batch, op.rows, op.columns))
        return [(batch * op.rows + row) * op.length, (batch * op.columns + column) * op.length]
    aligned = [operand.aligned(position) for operand in node.operands]
    if isinstance(node.op, Gather):
        aligned[0] = node.at(node.op.address, position)
    return aligned


def footprint(
    reads: Iterable[tuple[Node, Index]], is_stored: Callable[[Node], bool] = lambda _: False
) -> Footprint:
    found = Footprint()
    pending = [Access(node, position, True) for node, position in reads]
    seen = set()
    while pending:
        node, position, direct = access = pending.pop()
        if access in seen or node.is_literal:
            continue
        seen.add(access)
        if is_stored(node) or not is_lazy(node):
            found.accesses.append(access)
            continue
        found.computed.append(node)
        positions = operand_positions(node, position)
        directs = [direct] * len(positions)
        if isinstance(node.op, View) and len(positions) > 1:
            found.conditions += [node.at(c, position) for p in node.op.pieces for c in p.conditions]
            directs = [False] * len(positions)
        elif isinstance(node.op, Gather):
            starts = footprint(zip(node.operands[1:], positions[1:], strict=True), is_stored)
            found.starts += [start.address for start in starts.accesses]
            directs[0] = False
        elif isinstance(node.op, Scores):
            directs = [False, False]
        elif isinstance(node.op, Iota):
            found.numbers.append(node.at(node.op.value, position))
        pending += map(Access, node.operands, positions, directs)
    return found


def distances(
    node: Node, first: Index, second: Index, is_stored: Callable[[Node], bool] = lambda _: False
) -> list[int]:
    """How far apart two elements' sources lie, in each array that both read."""
    near, far = (footprint([(node, at)], is_stored).accesses for at in (first, second))
    pairs = zip(near, far, strict=False)
    return [abs(signed_typical(a.address.offset - b.address.offset)) for a, b in pairs]


def weights_of(node: Node) -> list[Node]:
    """The operands of a sum over scores that are made from those."""
    return list(node.operands[: len(node.operands) // 2])


def weight_nodes(node: Node) -> list[Node]:
    """The elementwise work on scores behind such a sum, with the scores and the other arrays it reads."""
    work = ancestors(weights_of(node), lambda x: not isinstance(x.op, Elementwise))
    return list(dict.fromkeys([*(x for y in work for x in y.operands), *weights_of(node)]))


def elementwise_cone(node: Node, is_known: Callable[[Node], bool]) -> list[Node]:
    """The elementwise nodes behind `node`, operands first.

    Evaluators walk this list, since a random-number chain is too deep to recurse through.
    """
    return ancestors([node], lambda x: not isinstance(x.op, Elementwise) or is_known(x))
