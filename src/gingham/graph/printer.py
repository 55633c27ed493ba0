"""A graph as text for people, with a line for each node:

(%0: float32[6]) {
  %1: float32[6] = tanh(%0)
  return %1
}
"""

import dataclasses
import itertools
from collections.abc import Iterator

from gingham.graph.nodes import Constant, Elementwise, Graph, Node, View

MOST_SHOWN = 8


def show(graph: Graph) -> str:
    return "\n".join(_lines(graph, itertools.count()))


def _lines(graph: Graph, numbers: Iterator[int]) -> Iterator[str]:
    names = {x: f"%{next(numbers)}" for x in graph.parameters}
    yield f"({', '.join(f'{names[x]}: {_type(x)}' for x in graph.parameters)}) {{"
    for node in graph.nodes:
        if node.is_literal:
            names[node] = str(node.values[0])
        elif node not in names:
            names[node] = f"%{next(numbers)}"
            operands = ", ".join(names[x] for x in node.operands)
            yield f"  {names[node]}: {_type(node)} = {_operation(node)}({operands})"
            for region in node.regions:
                yield from (f"    {line}" for line in _lines(region, numbers))
    yield f"  return {', '.join(names[x] for x in graph.results)}"
    yield "}"


def _type(node: Node) -> str:
    return f"{node.dtype}[{node.size}]" if node.size or not node.regions else "results"


def _operation(node: Node) -> str:
    match node.op:
        case Elementwise(name):
            return name
        case Constant():
            return f"constant{node.values[:MOST_SHOWN].tolist()}"
        case View(pieces):
            each = (" if ".join(map(str, (x.address, *x.conditions))) for x in pieces)
            return f"view[{' else '.join(each)}]"
    details = []
    for field in dataclasses.fields(node.op):
        value = getattr(node.op, field.name)
        if field.name == "combiner":
            details.append(value.monoid or "custom")
        elif value != field.default and field.name not in (
            "condition",
            "body",
            "branches",
            "function",
        ):
            details.append(f"{field.name}={value}")
    return type(node.op).__name__.lower() + f"[{', '.join(details)}]" * bool(details)
