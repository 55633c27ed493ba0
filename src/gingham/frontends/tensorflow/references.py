"""Updates of TensorFlow 1's reference variables, as the operations that take a handle instead."""

import inspect
from collections.abc import Sequence

from gingham.frontends.tensorflow import private
from gingham.frontends.tensorflow.flow import writes
from gingham.frontends.tensorflow.private import Operation, Tensor, tf


def with_handles(op_type: str) -> str:
    bare = op_type.removeprefix("Resource")
    return f"{bare}VariableOp" if bare.startswith("Assign") else f"Resource{bare}"


def is_update(op: Operation) -> bool:
    return bool(op.inputs) and private.is_ref(op.inputs[0]) and writes(op)


def can_move(op: Operation) -> bool:
    """To the device."""
    return is_update(op) and private.xla_can_compile(with_handles(op.type))


def update(op_type: str, like: Operation, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    function = getattr(tf.raw_ops, with_handles(op_type))
    names = list(inspect.signature(function).parameters)
    options = {name: like.get_attr(name) for name in names if name in like.node_def.attr}
    options.pop("validate_shape", None)  # A handle of gingham's has no shape to validate against.
    function(**dict(zip(names, inputs, strict=False)), **options)
    return inputs[: len(like.outputs)]
