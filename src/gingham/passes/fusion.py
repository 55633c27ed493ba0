"""Groups kept nodes into kernels.

Nodes are taken in program order. Each joins the latest kernel that it depends on, or a later one
that reads the same data, provided that whatever it needs from that kernel is computed at the very
point where it is needed. Kernels are ranked, and a node never joins one that ranks before any of its
inputs, so no cycle can form and no search of the graph is needed.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from gingham.base.dtypes import BF16
from gingham.base.target import Target
from gingham.graph.access import Access, footprint, is_lazy
from gingham.graph.fragment import Axes, in_place, points
from gingham.graph.index import Index, Var, flatten, invert
from gingham.graph.nodes import (
    Attention,
    Constant,
    Contract,
    Control,
    Elementwise,
    Graph,
    Node,
    Parameter,
    Reduce,
    Result,
    RowWise,
    Scatter,
    Update,
    element,
)  # fmt: skip
from gingham.graph.sizes import typical
from gingham.passes.bundling import bindings, room_for_buffers
from gingham.passes.ownership import origin, overwritten
from gingham.passes.storing import cost

SMALL = 4096
"""Kernels with so few results run as early as they can, so that others can build on them."""
MOST_BUFFERS = 32
MOST_REDUCTIONS = 6
MOST_WORK = 600
MOST_EPILOGUE_WORK = {False: 48, True: 72}
"""A contraction's epilogue is unrolled many times over, but on matrix units it is a loop."""
ROUNDING = 6
"""The work of rounding to bfloat16, which gingham does with integers."""
Solitary = Control | Scatter | RowWise
"""These share their group with nothing."""


@dataclass(eq=False)
class Group:
    """The makings of a kernel, or a single control node."""

    axes: Axes
    rank: tuple[int, int]
    positions: dict[Node, Index] = field(default_factory=dict)
    inputs: dict[Node, None] = field(default_factory=dict)
    work: int = 0

    @property
    def leader(self) -> Node:
        return next(iter(self.positions))

    @property
    def reductions(self) -> list[Reduce]:
        return [node.op for node in self.positions if isinstance(node.op, Reduce)]

    @property
    def is_map(self) -> bool:
        return all(is_lazy(node) or isinstance(node.op, Update) for node in self.positions)


@dataclass
class Candidate:
    node: Node
    size: int
    """Of the space in which `reads` are written: the node's points, or a reduction's terms."""
    reads: list[Access]
    work: int

    def agrees_with(self, positions: dict[Node, Index], position: Index) -> bool:
        """Whatever it reads from a kernel's members, it reads where they are computed."""
        here = {element(self.size): position}
        return all(
            direct and not in_place(source) and address.substitute(here) == positions[source]
            for source, address, direct in self.reads
            if source in positions
        )


def fuse(graph: Graph, stored: set[Node], target: Target) -> list[Group]:
    """The groups, in an order in which they can run."""
    groups: list[Group] = []
    producer: dict[Node, Group] = {}
    readers: dict[Node | Group, list[Group]] = defaultdict(list)
    serials = itertools.count()
    for node in graph.nodes:
        if isinstance(node.op, Result):
            producer[node] = producer[node.operands[0]]
        is_empty = not node.size and not isinstance(node.op, Control)
        if node not in stored or is_empty or isinstance(node.op, Parameter | Constant | Result):
            continue
        candidate = _candidate(node, stored)
        sources = list(dict.fromkeys(access.node for access in candidate.reads))
        earlier = {group for operand in overwritten(node) for group in readers[operand]}
        needed = [*earlier, *(producer[x] for x in sources if x in producer)]
        latest = max(needed, key=lambda group: group.rank, default=None)
        floor = latest.rank if latest else (-1, -1)
        # Siblings read the same large array, or what the same kernel produced.
        shared = [
            producer.get(x, x) for x in sources if 4 * typical(x.size) >= typical(candidate.size)
        ]
        siblings = [group for key in shared for group in readers[key][-2:] if group.rank > floor]
        for group in [*filter(None, [latest]), *siblings]:
            arrays = {*group.inputs, *group.positions, node, *sources}
            buffers = bindings(set(map(origin, arrays)), target)
            if (
                group not in earlier
                and buffers <= min(room_for_buffers(target), MOST_BUFFERS)
                and _join(group, candidate)
            ):
                break
        else:
            serial = next(serials)
            early = typical(node.size) <= SMALL and not isinstance(node.op, Control)
            group = Group(Axes.of(node), (floor[0] if early else serial, serial))
            group.positions[node] = _own_position(node)
            groups.append(group)
        producer[node] = group
        group.work += candidate.work
        for source in sources:
            if source not in group.positions:
                group.inputs[source] = None
                for key in {source, producer.get(source, source)}:
                    if readers[key][-1:] != [group]:
                        readers[key].append(group)
    return sorted(groups, key=lambda group: group.rank)


def _own_position(node: Node) -> Index:
    axes = Axes.of(node)
    own = axes if isinstance(node.op, RowWise) else axes[:4]
    return flatten([axis.index for axis in own], [axis.extent for axis in own])


def _candidate(node: Node, stored: set[Node]) -> Candidate:
    size = node.operands[0].size if isinstance(node.op, Reduce) else points(node)
    here = element(size).index
    if isinstance(node.op, Control):
        return Candidate(node, size, [Access(x, here, False) for x in node.operands], 0)
    reads = [(node, here)] if is_lazy(node) else [(x, x.aligned(here)) for x in node.operands]
    found = footprint(reads, lambda x: x in stored and x is not node)
    accesses = found.accesses + [Access(x, here, False) for x in overwritten(node)]
    return Candidate(
        node, size, accesses, sum(cost(x) + ROUNDING * _rounds(x) for x in found.computed)
    )


def _rounds(node: Node) -> bool:
    return node.dtype == BF16 and isinstance(node.op, Elementwise) and node.op.name != "select"


def _join(group: Group, candidate: Candidate) -> bool:
    """Adds the node to the group, if it can be."""
    node, leader = candidate.node, group.leader.op
    if isinstance(leader, Solitary) or isinstance(node.op, Solitary | Contract | Attention):
        return False
    if isinstance(leader, Attention) and (
        isinstance(node.op, Reduce) or typical(candidate.size) > typical(group.leader.size)
    ):
        return False
    is_on_units = group.leader.operands and group.leader.operands[0].dtype != group.leader.dtype
    limit = MOST_EPILOGUE_WORK[bool(is_on_units)] if isinstance(leader, Contract) else MOST_WORK
    if group.work + candidate.work > limit:
        return False
    if isinstance(node.op, Reduce):
        return _join_reduction(group, candidate, node.op)
    split = group.axes.split.extent != 1
    for position in _possible_positions(group, candidate):
        if candidate.agrees_with(group.positions, position):
            if split and group.axes.term not in position.variables:
                return False
            group.positions[node] = position
            return True
    return False


def _possible_positions(group: Group, candidate: Candidate) -> list[Index]:
    here = element(candidate.size)
    inside = [access for access in candidate.reads if access.node in group.positions]
    positions = [
        inverse.substitute({here: group.positions[source]})
        for source, address, _ in inside
        if source.size == candidate.size and (inverse := invert(address, here)) is not None
    ]
    _, _, row, _, term = group.axes
    if group.is_map and candidate.size == row.extent:
        positions.append(row.index)
    elif inside and group.reductions and candidate.size == row.extent * term.extent:
        # It spreads a row's result over that row's terms, in whichever order they were read.
        natural = row.index * term.extent + term.index
        positions.append(
            natural if group.reductions[0].lengthwise else term.index * row.extent + row.index
        )
    return positions


def _join_reduction(group: Group, candidate: Candidate, op: Reduce) -> bool:
    axes = Axes.of(candidate.node)
    terms = axes.row.index * op.length + axes.term.index
    positions = group.positions
    if group.is_map:
        if (point := _point_of_map(group, candidate, terms)) is None:
            return False
        positions = {x: p.substitute({group.axes.row: point}) for x, p in positions.items()}
    else:
        same_kind = all(
            (x.lengthwise, x.ordered) == (op.lengthwise, op.ordered) for x in group.reductions
        )
        if axes != group.axes or not same_kind or not 0 < len(group.reductions) < MOST_REDUCTIONS:
            return False
    if not candidate.agrees_with(positions, terms):
        return False
    group.axes, group.positions = axes, {**positions, candidate.node: _own_position(candidate.node)}
    return True


def _point_of_map(group: Group, candidate: Candidate, terms: Index) -> Index | None:
    """Which of a map's points each term needs, if the reduction visits each of them just once."""
    here: Var = element(candidate.size)
    if group.axes.row.extent != candidate.size or any(map(in_place, group.positions)):
        return None
    for source, address, _ in candidate.reads:
        if source in group.positions and invert(address, here) is not None:
            if (inverse := invert(group.positions[source], group.axes.row)) is not None:
                return inverse.substitute({group.axes.row: address.substitute({here: terms})})
    return None
