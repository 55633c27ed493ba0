"""A run of a graph's operations as a function of its own, and how TensorFlow's CPU runs that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gingham.frontends.tensorflow import private, variables
from gingham.frontends.tensorflow.flow import Flow, is_reference, origin
from gingham.frontends.tensorflow.placement import Run
from gingham.frontends.tensorflow.private import Operation, Tensor, tf
from gingham.frontends.tensorflow.replay import GraphContext, Retracing

Values = dict[str, Any]
"""By the name of a tensor: an eager tensor or a NumPy array."""
OWN = "_gingham_own"
"""Marks the functions that are made here, which TensorFlow must run itself."""


def trace(function: Callable[..., list[Tensor]], specs: Sequence[Any]) -> Any:
    with private.eagerly():
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    setattr(private.atomic_function(concrete), OWN, True)
    return concrete


class Segment:
    def __init__(
        self,
        flow: Flow,
        ops: list[Operation],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        context: GraphContext,
    ) -> None:
        self.flow, self.ops, self.outputs, self.context = flow, ops, outputs, context
        self.tensors = [x for x in inputs if not is_reference(x)]
        self.references = [x for x in inputs if is_reference(x)]

    def is_final(self, output: Tensor) -> bool:
        """The program sees it. Under a tape, a function also returns all that its gradient needs."""
        is_taped = self.context.name.startswith(private.FORWARD)
        return (
            not is_taped
            and output.dtype != tf.variant
            and any(x is output for x in self.flow.outputs)
        )

    def replay(self, replay: Retracing, arguments: Sequence[Any]) -> list[Any]:
        """From the tensors and then the references, to the outputs."""
        inputs = self.tensors + self.references
        values = {x.name: argument for x, argument in zip(inputs, arguments, strict=True)}
        for x in self.references:
            private.copy_handle_data(x, values[x.name])
        replay.run(self.flow, self.ops, values)
        return [
            tf.zeros([], x.dtype) if values[x.name] is None else values[x.name]  # Never read.
            for x in self.outputs
        ]

    @functools.cached_property
    def for_cpu(self) -> Any:
        """It captures the positions of its random streams."""
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in self.tensors]
        specs += [tf.TensorSpec([], tf.resource)] * len(self.references)
        return trace(lambda *arguments: self.replay(Retracing(self.context), arguments), specs)

    def call_on_cpu(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        """From the tensors, the references and the captures."""
        with private.eagerly():
            given = map(tf.convert_to_tensor, arguments)
            return private.atomic_function(self.for_cpu).call_flat(*given) or []

    @functools.cached_property
    def _pipeline_inputs(self) -> list[tuple[str, str]]:
        datasets = (op for op in self.ops if "Dataset" in op.type)
        return [(op.type, origin(x).name) for op in datasets for x in op.inputs if is_reference(x)]

    def on_cpu(self, values: Values) -> None:
        for op_type, name in self._pipeline_inputs:
            variables.before_operation(op_type, [values.get(name)])
        given = [values[x.name] for x in self.tensors + self.references]
        results = self.call_on_cpu([*given, *self.for_cpu.captured_inputs])
        values.update(zip((x.name for x in self.outputs), results, strict=False))


def segments_of(
    flow: Flow, runs: Sequence[Run], wanted: Sequence[Tensor], context: GraphContext
) -> list[Segment]:
    """Each takes what the earlier ones have made, and gives what the later ones need."""
    needed = {origin(x).name for x in wanted}
    segments = []
    for _, ops in reversed(runs):
        own = set(ops)
        predicates = (x for op in ops for x in _predicates(flow, op))
        used = (origin(x) for x in (*(x for op in ops for x in op.inputs), *predicates))
        inputs = {
            x.name: x
            for x in used
            if x.name in flow.given or not (x.op in own or x.op.type == "Const")
        }
        needed -= flow.given
        made = (x for op in ops if op.type != "Const" for x in op.outputs)
        outputs = [x for x in made if x.name in needed]
        segments.append(Segment(flow, ops, list(inputs.values()), outputs, context))
        needed |= inputs.keys()
    return segments[::-1]


def _predicates(flow: Flow, op: Operation) -> list[Tensor]:
    merged = map(flow.conditions_on, op.inputs) if op.type == "Merge" else []
    return [x for each in (flow.conditions.get(op, {}), *merged) for x in each.values()]
