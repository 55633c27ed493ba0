"""Finds the exponentials and quotients that need not be good to the last bit.

Where a shader's language leaves them loose, gingham's own take some twenty instructions each. That is most of
the time of an activation in half precision, whose rounding then drops all that they have gained. So an
exponential is `Rough` if only smooth arithmetic leads from it to such a rounding. Within attention's weights,
both always are.

It is the node that is marked, so all kernels that compute it again get the same bits.
"""

from gingham.base.dtypes import F32, is_narrow_float, widened
from gingham.base.target import Target
from gingham.graph.access import weight_nodes
from gingham.graph.nodes import Attention, Elementwise, Graph, Node, Rough, with_regions

EXPONENTIAL, DIVIDE = Elementwise("exponential"), Elementwise("divide")
SMOOTH = frozenset(map(Elementwise, "add subtract multiply divide negate select convert".split()))


def roughen(graph: Graph, target: Target) -> Graph:
    if EXPONENTIAL.name not in target.dialect.lacking:
        return graph
    sums = (x for x in graph.nodes if isinstance(x.op, Attention))
    chosen = {x for y in sums for x in weight_nodes(y) if x.op in (EXPONENTIAL, DIVIDE)}
    chosen |= {x for x in _only_rounded(graph) if x.op == EXPONENTIAL}
    chosen = {x for x in chosen if widened(x.dtype) == F32 and x.size != 1}
    if not (chosen or any(x.regions for x in graph.nodes)):
        return graph

    def rebuild(node: Node, operands: list[Node]) -> Node:
        if node in chosen and isinstance(node.op, Elementwise):
            return node.changed(Rough(node.op.name), operands)
        return node.changed(with_regions(node.op, lambda x: roughen(x, target)), operands)

    return graph.rebuilt(rebuild)


def _only_rounded(graph: Graph) -> set[Node]:
    users, results, found = graph.users(), set(graph.results), set[Node]()
    for node in reversed(graph.nodes):
        is_passed_on = node.dtype == F32 and node not in results
        if is_narrow_float(node.dtype) or (
            is_passed_on
            and all(x in found and (x.op in SMOOTH or x.plain_address) for x in users[node])
        ):
            found.add(node)
    return found
