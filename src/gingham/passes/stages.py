"""Cuts a partitioned graph at its exchanges, into programs that one device runs alone.

Each of those is checked like any other, so a replay never repeats an exchange.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gingham.graph.access import is_lazy
from gingham.graph.nodes import (
    Constant,
    Exchange,
    Graph,
    Iota,
    Node,
    Parameter,
    Result,
    View,
    ancestors,
)  # fmt: skip
from gingham.graph.subgraph import extract
from gingham.graph.tensor import Tensor, concatenate

PACKED_BELOW = 1 << 20
"""Bytes. A larger array gains nothing from travelling in another's company."""
MOST_PACKED = 16 << 20


@dataclass(frozen=True, eq=False)
class Compute:
    graph: Graph
    inputs: list[Node]
    outputs: list[Node]


@dataclass(frozen=True, eq=False)
class Communication:
    """Exchanges that are made together, or one loop or branch that has exchanges inside."""

    nodes: list[Node]
    results: list[Node]
    regions: list[StagedGraph]

    @property
    def inputs(self) -> list[Node]:
        return [operand for node in self.nodes for operand in node.operands]


@dataclass(frozen=True)
class StagedGraph:
    graph: Graph
    stages: list[Compute | Communication]


def communicates(node: Node) -> bool:
    inner = (x for region in node.regions for x in region.nodes)
    return isinstance(node.op, Exchange) or any(map(communicates, inner))


def cut_into_stages(graph: Graph) -> StagedGraph:
    graph = _pack(graph)
    rounds, last = _rounds(graph)
    given = {x for x in graph.nodes if isinstance(x.op, Result) and x.operands[0] in rounds}
    homes = _homes(graph, rounds, given, last)
    # What each stage must hand on. Later stages work out views and constants for themselves.
    wanted: dict[int, dict[Node, None]] = defaultdict(dict)
    wanted[last].update(dict.fromkeys(graph.results))
    for node, number in rounds.items():
        wanted[number].update(dict.fromkeys(node.operands))
    stages: list[Compute | Communication] = []
    for number in range(last, -1, -1):
        communication = [node for node in rounds if rounds[node] == number]
        exchanges = [node for node in communication if not node.regions]
        for nodes in filter(None, [exchanges, *([node] for node in communication if node.regions)]):
            results = [x for x in graph.nodes if x in given and x.operands[0] in nodes]
            stages.append(
                Communication(nodes, results, list(map(cut_into_stages, nodes[0].regions)))
            )
        earlier = {x for x, home in homes.items() if home < number and not _is_free(x)}
        outside = earlier | given | set(graph.parameters)
        stage = _compute([x for x in wanted[number] if x not in outside], outside)
        for node in (*wanted[number], *stage.inputs):
            if node in earlier:
                wanted[homes[node]][node] = None
        stages += [stage] if stage.outputs else []
    return StagedGraph(graph, stages[::-1])


def _is_free(node: Node) -> bool:
    return isinstance(node.op, View | Constant | Iota)


def _rounds(graph: Graph) -> tuple[dict[Node, int], int]:
    """The stage that each communication follows, and the last stage.

    Communications are as late as can be, which brings all of a step's gradients into one.
    """
    ahead = dict.fromkeys(graph.nodes, 0)
    communications = {}
    for node in reversed(graph.nodes):
        if communicates(node):
            ahead[node] = communications[node] = ahead[node] + 1
        for operand in node.operands:
            ahead[operand] = max(ahead[operand], ahead[node])
    last = max(communications.values(), default=0)
    return {node: last - communications[node] for node in reversed(communications)}, last


def _homes(graph: Graph, rounds: dict[Node, int], given: set[Node], last: int) -> dict[Node, int]:
    """Sums are early, which frees their operands. The rest is late, so that it fuses with its users."""
    early: dict[Node, int] = {}
    for node in graph.nodes:
        ready = (early[x] for x in node.operands)
        early[node] = rounds[node] + 1 if node in rounds else max(ready, default=0)
    homes, needed = {}, dict.fromkeys(graph.nodes, last)
    for node in reversed(graph.nodes):
        home = rounds.get(node, needed[node] if is_lazy(node) else early[node])
        for operand in node.operands:
            needed[operand] = min(needed[operand], home)
        if not (node in rounds or node in given or isinstance(node.op, Parameter)):
            homes[node] = home
    return homes


def _compute(outputs: list[Node], outside: Collection[Node]) -> Compute:
    inside = sorted(ancestors(outputs, outside.__contains__), key=lambda node: node.serial)
    inputs, copies = extract(inside)
    return Compute(
        Graph(map(copies.__getitem__, inputs), [copies[x] for x in outputs]), inputs, outputs
    )


def _pack(graph: Graph) -> Graph:
    """Joins the small arrays that go the same way at the same time, since every copy has a fixed cost."""
    rounds, _ = _rounds(graph)
    packs: dict[object, list[list[Node]]] = defaultdict(lambda: [[]])
    for node, number in rounds.items():
        if isinstance(node.op, Exchange) and node.operands[0].nbytes < PACKED_BELOW:
            alike = packs[number, node.op.routes, node.operands[0].dtype]
            if sum(x.operands[0].nbytes for x in alike[-1]) > MOST_PACKED:
                alike.append([])
            alike[-1].append(node)
    pack_of = {x: pack for alike in packs.values() for pack in alike if len(pack) > 1 for x in pack}
    # A pack needs all its members' operands, so the graph is remade in the order of the rounds.
    stage: dict[Node, int] = {}
    for node in graph.nodes:
        stage[node] = 2 * rounds[node] + 1 if node in rounds else 0
        for operand in node.operands:
            stage[node] = max(stage[node], stage[operand] + (operand in rounds))
    new = {node: node for node in graph.parameters}
    pieces: dict[Node, list[Node]] = {}
    for node in sorted(graph.nodes, key=stage.__getitem__):
        if node in pack_of:
            if node not in pieces:
                pieces |= _joined(pack_of[node], new)
        elif isinstance(node.op, Result) and node.operands[0] in pieces:
            new[node] = pieces[node.operands[0]][node.op.number]
        elif node not in new:
            new[node] = node.changed(operands=[new[x] for x in node.operands])
    return Graph(graph.parameters, [new[x] for x in graph.results])


def _joined(pack: Sequence[Node], new: dict[Node, Node]) -> dict[Node, list[Node]]:
    """Each member's results, as slices of one exchange's."""
    op = pack[0].op
    assert isinstance(op, Exchange)
    columns = zip(*(node.operands for node in pack), strict=True)
    wholes = [concatenate([Tensor(new[x], (x.size,)) for x in column], 0) for column in columns]
    exchange, like = pack[0].changed(operands=[x.node for x in wholes]), wholes[0]
    results = [
        Tensor(Node(Result(number), [exchange], like.dtype, like.size), like.shape)
        for number in range(len(op.routes[0]))
    ]
    pieces, start = {}, 0
    for node in pack:
        span = range(start, start := start + node.operands[0].size)
        pieces[node] = [x.slice(span).node for x in results]
    return pieces
