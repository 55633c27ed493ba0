"""Keeps every kernel within the device's count of buffers, which WebGPU lets be as low as eight."""

from collections.abc import Iterable

from gingham.base.target import Target
from gingham.graph.nodes import Control, Copy, Graph, Node, Result, with_regions
from gingham.graph.sizes import typical
from gingham.graph.tensor import Tensor, concatenate
from gingham.passes.ownership import overwritten


def bindings(nodes: Iterable[Node], target: Target) -> int:
    return sum(target.dialect.bindings_for(typical(node.nbytes)) for node in nodes)


def room_for_buffers(target: Target) -> int:
    return target.arguments - 1  # One is for the checks.


def bundle_operands(graph: Graph, target: Target) -> Graph:
    """A node with too many operands reads some from one array, into which they are first copied."""
    most = room_for_buffers(target) - 1

    if not any(len(node.operands) > most or node.regions for node in graph.nodes):
        return graph

    def rebuild(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Control | Result):
            return node.changed(
                with_regions(node.op, lambda x: bundle_operands(x, target)), operands
            )
        kept = len(overwritten(node))
        while len(sources := {_source(x) for x in operands if not x.is_literal}) > most:
            free = sorted(sources - set(operands[:kept]), key=lambda x: (typical(x.size), x.serial))
            alike = max(([x for x in free if x.dtype == y.dtype] for y in free), key=len)[:most]
            if len(alike) < 2:
                break
            places = _bundled(alike, node)
            operands[kept:] = [_reading(x, places) for x in operands[kept:]]
        return node.changed(operands=operands)

    return graph.rebuilt(rebuild)


def _source(node: Node) -> Node:
    return node if node.plain_address is None else _source(node.operands[0])


def _reading(node: Node, places: dict[Node, Node]) -> Node:
    if node.plain_address is None:
        return places.get(node, node)
    return node.changed(operands=[_reading(node.operands[0], places)])


def _bundled(nodes: list[Node], user: Node) -> dict[Node, Node]:
    joined = concatenate([Tensor(x, (x.size,)) for x in nodes], 0).node
    bundle = Tensor(
        Node(Copy(), [joined], joined.dtype, joined.size, user.location), (joined.size,)
    )
    places, start = {}, 0
    for node in nodes:
        places[node] = bundle.slice(slice(start, start + node.size)).node
        start += node.size
    return places
