"""What a branch keeps for its gradient. TensorFlow wraps each such value in an optional, which the
other branches leave empty. XLA has no optionals, so they exist only while a segment is traced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gingham.frontends.tensorflow import private
from gingham.frontends.tensorflow.flow import LOOPS, within
from gingham.frontends.tensorflow.private import Graph, Operation, Tensor, tf


@dataclass(frozen=True)
class Optional:
    """This is no tensor, so that any other use of it fails to trace, and is left to the host."""

    values: Sequence[Any] = ()


RULES: dict[str, Callable[..., Any]] = {
    "OptionalNone": lambda _: Optional(),
    "OptionalFromValue": lambda _, *values: Optional(values),
    "OptionalGetValue": lambda _, optional: optional.values,
}


def is_for_gradient(op: Operation) -> bool:
    """And not an iterator's, say. A branch with a loop must not run unless it is chosen."""
    if op.type == "OptionalGetValue":
        return private.is_gradient_of_branch(op.graph)
    return op.type in RULES and private.is_branch(op.graph) and not _has_loop(op.graph)


def _has_loop(graph: Graph) -> bool:
    if not hasattr(graph, "_gingham_has_loop"):
        inside = (x for op in graph.get_operations() for x in within(op))
        graph._gingham_has_loop = any(x.type in LOOPS for x in inside)
    return bool(graph._gingham_has_loop)


def is_made_in(graph: Graph) -> bool:
    return any(x.op.type == "OptionalFromValue" for x in graph.outputs)


def select(number: Tensor, choices: Sequence[Any]) -> Any:
    """One result of a conditional, from that of each branch. No two branches fill one optional."""
    if isinstance(choices[0], Optional):
        return max(choices, key=lambda x: len(x.values))
    return tf.gather(tf.stack(choices), number)
