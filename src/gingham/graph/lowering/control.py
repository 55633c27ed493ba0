"""Loops, branches and host calls.

A body is traced into a graph of its own. Nodes are numbered as they are made, so those older than
the tracing are what the body has captured, and they become further parameters.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from gingham.base.dtypes import I32, Array, DType, is_float
from gingham.graph.nodes import (
    Barrier,
    Case,
    Graph,
    HostCall,
    Node,
    Op,
    Parameter,
    Result,
    While,
    ancestors,
    parameter,
)  # fmt: skip
from gingham.graph.subgraph import extract
from gingham.graph.tensor import Function, Shape, Tensor, scalar


def while_loop(condition: Function, body: Function, initial: Sequence[Tensor]) -> list[Tensor]:
    (test, step), captured, _ = _trace([condition, body], initial)
    return _results(While(test, step), [*(x.node for x in initial), *captured], initial)


def repeat(count: int, body: Function, initial: Sequence[Tensor]) -> list[Tensor]:
    """Calls body(counter, *state) for each counter below `count`."""
    return while_loop(
        lambda counter, *_: [counter < count],
        lambda counter, *state: [counter + 1, *body(counter, *state)],
        [scalar(0, I32), *initial],
    )[1:]


def case(selector: Tensor, branches: Sequence[Function]) -> list[Tensor]:
    graphs, captured, results = _trace(branches, [])
    return _results(Case(tuple(graphs)), [selector.node, *captured], results)


def barrier(x: Tensor) -> Tensor:
    """Indices and scalars pass, since what is made of those alone is better made once."""
    if x.size in (0, 1) or not is_float(x.dtype):
        return x
    return Tensor(Node(Barrier(), [x.node], x.dtype, x.size), x.shape)


def on_host(
    function: Callable[..., Sequence[Array]],
    operands: Sequence[Tensor],
    results: Sequence[tuple[Shape, DType]],
) -> list[Tensor]:
    flat = functools.partial(_flat, function, [x.shape for x in operands], [x for _, x in results])
    call = Node(HostCall(flat), [x.node for x in operands])
    return [
        Tensor(Node(Result(number), [call], dtype, math.prod(shape)), shape)
        for number, (shape, dtype) in enumerate(results)
    ]


def _flat(
    function: Callable[..., Sequence[Array]],
    shapes: Sequence[Shape],
    dtypes: Sequence[DType],
    *arrays: Array,
) -> list[Array]:
    values = function(*map(np.reshape, arrays, shapes))
    return [np.asarray(x, dtype).ravel() for x, dtype in zip(values, dtypes, strict=True)]


def _results(op: Op, operands: Sequence[Node], like: Sequence[Tensor]) -> list[Tensor]:
    control = Node(op, operands)
    return [
        Tensor(Node(Result(number), [control], x.dtype, x.size), x.shape)
        for number, x in enumerate(like)
    ]


def _trace(
    functions: Sequence[Function], like: Sequence[Tensor]
) -> tuple[list[Graph], list[Node], Sequence[Tensor]]:
    """Graphs of the functions, the older nodes that they use, and the last one's results.

    Each graph takes arguments like `like`, and then the captured nodes.
    """
    boundary = Node(Parameter(-1)).serial
    arguments = [Tensor(parameter(n, x.node), x.shape) for n, x in enumerate(like)]
    results = [function(*arguments) for function in functions]
    roots = [x.node for outputs in results for x in outputs]

    def is_outside(node: Node) -> bool:
        return node.serial < boundary

    inside = sorted(ancestors(roots, is_outside), key=lambda node: node.serial)
    captured, new = extract(inside, roots, [x.node for x in arguments])
    parameters = [*(x.node for x in arguments), *(new[node] for node in captured)]
    graphs = [Graph(parameters, [new[x.node] for x in outputs]) for outputs in results]
    return graphs, captured, results[-1]
