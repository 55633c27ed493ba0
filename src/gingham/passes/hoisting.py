"""Sorts an array before a loop, if it is the same in every trip.

A scatter sorts its indices. Those of a graph's edges or of a sparse matrix seldom change from trip to trip,
and the sort takes longer than the scatter. Other such work stays where it is, since whatever moves out of a
loop takes memory for as long as the loop runs.
"""

import dataclasses

from gingham.graph.nodes import (
    Control,
    Graph,
    Node,
    Result,
    Sort,
    View,
    While,
    parameter,
    with_regions,
)
from gingham.passes.simplify import simplify


def hoist_sorts(graph: Graph) -> Graph:
    """Sorts of one array in several loops then become one."""
    return simplify(_hoisted(graph)) if any(map(_sorts_inside, graph.nodes)) else graph


def _sorts_inside(node: Node) -> bool:
    inner = (x for region in node.regions for x in region.nodes)
    return any(isinstance(x.op, Sort) or _sorts_inside(x) for x in inner)


def _hoisted(graph: Graph) -> Graph:
    def rebuild(node: Node, operands: list[Node]) -> Node:
        op = with_regions(node.op, _hoisted)
        if not (isinstance(op, While) and (hoisted := _invariant_sorts(op.body))):
            return node.changed(op, operands)
        given = dict(zip(op.body.parameters, operands, strict=True))
        operands += Graph(op.body.parameters, hoisted).inlined(given)

        def taking_them(region: Graph) -> Graph:
            new = [parameter(n, x) for n, x in enumerate(hoisted, len(region.parameters))]
            parameters = [*region.parameters, *new]
            kept = {x: x for x in region.parameters} | dict(zip(hoisted, new, strict=True))
            return Graph(parameters, region.inlined(kept))

        condition, body = taking_them(op.condition), taking_them(op.body)
        return node.changed(dataclasses.replace(op, condition=condition, body=body), operands)

    return graph.rebuilt(rebuild)


def _invariant_sorts(body: Graph) -> list[Node]:
    """What the trips need of a sort's results. Views stay inside, as they may be larger than their source."""
    varying, from_a_sort = set(body.parameters[: len(body.results)]), set[Node]()
    for node in body.nodes:
        if isinstance(node.op, Control | Result) or not varying.isdisjoint(node.operands):
            varying.add(node)
        elif isinstance(node.op, Sort) or not from_a_sort.isdisjoint(node.operands):
            from_a_sort.add(node)
    needed = [*(x for node in body.nodes if node in varying for x in node.operands), *body.results]
    for node in needed:
        if node in from_a_sort and isinstance(node.op, View):
            needed += node.operands
    return [x for x in dict.fromkeys(needed) if x in from_a_sort and not isinstance(x.op, View)]
