"""Cuts some nodes out of a graph, so that they stand alone."""

from collections.abc import Iterable, Sequence

from gingham.graph.nodes import Node, parameter


def extract(
    inside: Sequence[Node], results: Iterable[Node] = (), arguments: Sequence[Node] = ()
) -> tuple[list[Node], dict[Node, Node]]:
    """The nodes that they need from outside, in the order of first use, and a copy of each node.

    `inside` lists operands before their users. What comes from outside is copied as a parameter,
    numbered after the `arguments`, which are parameters already and stay as they are.
    """
    own = {*inside, *arguments}
    used = (*(operand for node in inside for operand in node.operands), *results)
    inputs = list(dict.fromkeys(x for x in used if x not in own))
    copies = {x: x for x in arguments}
    copies |= {x: parameter(number, x) for number, x in enumerate(inputs, len(arguments))}
    for node in inside:
        if node not in copies:
            copies[node] = node.changed(operands=[copies[x] for x in node.operands])
    return inputs, copies
