"""Inserts the copies that make writing in place safe.

Updates, scatters and loops overwrite an operand. That operand must be theirs alone, and a region's
results must be buffers that its caller can keep. Copies are ordinary lazy nodes, so most of them
fuse into whatever computes their operand and cost nothing.
"""

from dataclasses import replace

from gingham.graph.fragment import in_place
from gingham.graph.nodes import Case, Constant, Copy, Graph, Node, Parameter, Result, While
from gingham.graph.sizes import typical


def own_buffers(graph: Graph) -> Graph:
    """For a whole program, whose results may also be its arguments, constants or each other."""
    graph = _protect_operands(graph, carried=0)
    copies = {x: _copy(x) for x in dict.fromkeys(graph.results) if isinstance(origin(x).op, Result)}
    return Graph(graph.parameters, [copies.get(x, x) for x in graph.results])


def overwritten(node: Node) -> tuple[Node, ...]:
    if isinstance(node.op, While):
        return node.operands[: len(node.op.body.results)]
    return node.operands[:1] if in_place(node) else ()


def origin(node: Node) -> Node:
    """The node whose buffer this one lives in."""
    while in_place(node):
        node = node.operands[0]
    return node


def updates_in_place(body: Graph, number: int) -> bool:
    """Otherwise the loop alternates between two buffers for this carried value."""
    return source_of(body.results[number]) is body.parameters[number]


def source_of(node: Node) -> Node:
    """As `origin`, but also looking through loops that update in place."""
    node = origin(node)
    if isinstance(node.op, Result) and isinstance(loop := node.operands[0].op, While):
        if updates_in_place(loop.body, node.op.number):
            return source_of(node.operands[0].operands[node.op.number])
    return node


def _copy(node: Node) -> Node:
    return node.changed(Copy(), [node])


def _own_region(region: Graph, carried: int) -> Graph:
    region = _protect_operands(region, carried)
    results: list[Node] = []
    for number, result in enumerate(region.results):
        source = source_of(result)
        fresh = not isinstance(source.op, Parameter | Constant | Result)
        its_own = number < carried and source is region.parameters[number]
        results.append(result if (fresh or its_own) and result not in results else _copy(result))
    return Graph(region.parameters, results)


def _protect_operands(graph: Graph, carried: int) -> Graph:
    users, results = graph.users(), set(graph.results)
    borrowed = set(graph.parameters[carried:])

    def may_overwrite(writer: Node, operand: Node) -> bool:
        if operand in borrowed or operand in results or isinstance(operand.op, Constant):
            return False
        others = list(users[operand])
        others.remove(writer)
        # Other readers get stored before the write, which pays only if they are small.
        return all(
            x.serial < writer.serial and 2 * typical(x.size) <= typical(operand.size)
            for x in others
        ) and not any(operand in overwritten(x) for x in others)

    def rebuild(node: Node, operands: list[Node]) -> Node:
        for number, operand in enumerate(overwritten(node)):
            if not may_overwrite(node, operand):
                operands[number] = _copy(operands[number])
        match node.op:
            case While(condition, body) as op:
                condition, body = _own_region(condition, 0), _own_region(body, len(body.results))
                return node.changed(replace(op, condition=condition, body=body), operands)
            case Case(branches):
                return node.changed(Case(tuple(_own_region(b, 0) for b in branches)), operands)
        return node.changed(operands=operands)

    return graph.rebuilt(rebuild)
