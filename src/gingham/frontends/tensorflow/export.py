"""Turns a segment into a StableHLO module for one set of shapes, or finds what prevents that."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from gingham.base.dtypes import Array
from gingham.base.interruptions import is_interruption
from gingham.frontends import jax_private
from gingham.frontends.notices import gingham_failed
from gingham.frontends.tensorflow import lists, private, variables
from gingham.frontends.tensorflow.flow import uses
from gingham.frontends.tensorflow.placement import is_numeric
from gingham.frontends.tensorflow.private import Operation, Tensor, tf
from gingham.frontends.tensorflow.replay import SCOPE, Retracing
from gingham.frontends.tensorflow.segments import Segment, trace

SIZED_BY_DATA = "the size of an array depends on the data"
BOUNDED = "#stablehlo.bounds"
"""How XLA writes such a size, if it knows a limit."""


class ObstacleError(Exception):
    """A segment cannot be compiled. The culprit, if it is known, is among its operations."""

    def __init__(self, culprit: Operation | None, reason: str) -> None:
        self.culprit, self.reason = culprit, reason


@dataclass(frozen=True)
class Exported:
    """The module takes the arrays that are not baked in, each distinct variable, and the replay's
    own `state`. It gives the outputs (a list as its buffer and its length), and then all variables."""

    source: Any
    replay: Retracing
    state: list[Tensor]


def user_of(segment: Segment, tensor: Tensor) -> Operation | None:
    return next((op for op in segment.ops if uses(op, tensor)), None)


def _require_arrays(segment: Segment, handles: Sequence[Tensor]) -> None:
    def can_cross(x: Tensor) -> bool:
        return is_numeric(x) or private.item_spec(x) is not None

    for x in segment.tensors:
        if not (can_cross(x) or x.dtype == tf.string):
            raise ObstacleError(user_of(segment, x), "it takes something other than arrays")
    for x, handle in zip(segment.references, handles, strict=True):
        if not private.value_type(handle):
            raise ObstacleError(user_of(segment, x), "it takes a resource that holds no numbers")
    for x in segment.outputs:
        if not can_cross(x):
            raise ObstacleError(x.op, "it gives something other than arrays")
        if x.op.type == "Unique":  # Its rewrite serves only the optimizer beside it.
            raise ObstacleError(x.op, SIZED_BY_DATA)


def export(
    segment: Segment, arrays: dict[int, Array], baked: Collection[int], handles: Sequence[Tensor]
) -> Exported:
    """`arrays` has each tensor but text, by its number. The values of the `baked` are compiled in."""
    _require_arrays(segment, handles)
    replay = Retracing(segment.context, private.new_variable(False))
    distinct = variables.distinct(handles)
    specs = [tf.TensorSpec(x.shape, x.dtype) for n, x in arrays.items() if n not in baked]

    def function(*arguments: Tensor) -> list[Tensor]:
        given, references = iter(arguments), arguments[len(specs) :]
        inputs = []
        for n, x in enumerate(segment.tensors):
            # Text is only for assertions, which TensorFlow raises itself.
            value = tf.constant(arrays.get(n, "")) if n in baked or n not in arrays else next(given)
            inputs.append(lists.unstacked(value, x) if x.dtype == tf.variant else value)
        inputs += [references[n] for n in variables.numbering(handles)]
        results = []
        for x, value in zip(segment.outputs, segment.replay(replay, inputs), strict=True):
            if x.dtype == tf.variant:
                replay.originals.append(x.op)
                with tf.name_scope(f"{SCOPE}{len(replay.originals) - 1}"):
                    stack = lists.as_stack(value)
                    results += [lists.stacked(stack.handle, x), stack.length]
            else:
                results.append(value)
        state = tf.compat.v1.get_default_graph().external_captures
        pairs = zip(
            [*references, *state], map(private.value_type, [*distinct, *state]), strict=True
        )
        return results + [tf.raw_ops.ReadVariableOp(resource=x, dtype=dtype) for x, dtype in pairs]

    # XLA asks TensorFlow for their shapes.
    variables.before_operation("ReadVariableOp", handles)
    concrete = None
    try:
        concrete = trace(function, [*specs, *[tf.TensorSpec([], tf.resource)] * len(distinct)])
        state = list(concrete.captured_inputs)
        variables.before_operation("ReadVariableOp", state)
        with private.eagerly():
            source = jax_private.from_hlo(private.export(concrete, specs, [*distinct, *state]))
    except Exception as error:
        if is_interruption(error):
            raise
        if concrete is None:
            last = len(replay.originals) - 1
            raise ObstacleError(_outermost(segment, replay, last), gingham_failed(error)) from None
        raise ObstacleError(
            _named_in(str(error), segment, replay), _reason_in(str(error))
        ) from None
    if BOUNDED in source.operation.get_asm(large_elements_limit=1):
        text = source.operation.get_asm(
            large_elements_limit=1, enable_debug_info=True, use_local_scope=True
        )
        lines = "\n".join(x for x in text.splitlines() if BOUNDED in x)
        raise ObstacleError(_named_in(lines, segment, replay), SIZED_BY_DATA)
    return Exported(source, replay, state)


def _named_in(text: str, segment: Segment, replay: Retracing) -> Operation | None:
    numbers = map(int, re.findall(rf"{SCOPE}(\d+)", text))
    return _outermost(segment, replay, min(numbers, default=-1))


def _outermost(segment: Segment, replay: Retracing, number: int) -> Operation | None:
    """The segment's own operation that this one is, or is inside of."""
    own = set(segment.ops)
    return next((x for x in reversed(replay.originals[: number + 1]) if x in own), None)


def _reason_in(message: str) -> str:
    if "compile-time constant" in message:
        return SIZED_BY_DATA
    first = re.sub(rf"Failed getting HLO text: '|{SCOPE}\d+/|\s*\[Op:.*", "", message).strip()
    return f"XLA cannot compile it ({first.partition(chr(10))[0].rstrip('.')[:300]})"
