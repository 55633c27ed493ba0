"""Operations that XLA lacks, in terms of others, and the table of all rewrites."""

import math
from collections.abc import Callable
from typing import Any

from gingham.frontends.tensorflow import corrections, images, optionals, private, random, references
from gingham.frontends.tensorflow.flow import is_deduplication
from gingham.frontends.tensorflow.private import Operation, Tensor, tf

Rule = Callable[..., Tensor]
"""Takes the operation and then its inputs. Gives a result, or a sequence of them."""


def rule_for(op: Operation) -> Rule | None:
    if is_deduplication(op):
        return _unique
    if op.type in ("Bincount", "DenseBincount"):
        return None if _bins(op) is None else _bincount
    if "SparseApply" in op.type:
        return _sparse_update if private.xla_can_compile(_dense(op)) else None
    return optionals.RULES[op.type] if optionals.is_for_gradient(op) else RULES.get(op.type)


def is_correction(op: Operation) -> bool:
    """Its rule is there because XLA's own version differs from the CPU's."""
    return op.type in RULES and private.xla_can_compile(op.type)


def _dense(op: Operation) -> str:
    return references.with_handles(op.type.replace("Sparse", ""))


def _sparse_update(op: Operation, *inputs: Tensor) -> Tensor:
    """The dense update, undone in the other rows. Optimizers have made the indices distinct."""
    named = dict(zip((x.name for x in op.op_def.input_arg), inputs, strict=True))
    indices, dtype = named.pop("indices"), named["grad"].dtype
    handles = [x for x in named.values() if x.dtype == tf.resource]
    before = [tf.raw_ops.ReadVariableOp(resource=x, dtype=dtype) for x in handles]
    rows = tf.shape(before[0])[0]
    inside = tf.where(indices < tf.cast(rows, indices.dtype), indices, -1)
    named["grad"] = tf.math.unsorted_segment_sum(named["grad"], inside, rows)
    chosen = tf.math.unsorted_segment_sum(tf.ones_like(inside), inside, rows) > 0
    results = references.update(_dense(op), op, list(named.values()))
    for handle, old in zip(handles, before, strict=True):
        new = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.compat.v1.where(chosen, new, old))
    return results


def _unique(op: Operation, rows: Tensor) -> Tensor:
    """An optimizer's distinct rows, padded with the largest integer, which scatters drop."""
    count, order = tf.size(rows), tf.argsort(rows)
    ordered = tf.gather(rows, order)
    changes = tf.concat([[False], tf.not_equal(ordered[1:], ordered[:-1])], 0)[:count]
    places = tf.cumsum(tf.cast(changes, op.outputs[1].dtype))
    distinct = tf.math.unsorted_segment_min(ordered, places, count)
    return distinct, tf.math.unsorted_segment_sum(places, order, count)


def _erf(_: Operation, x: Tensor) -> Tensor:
    """XLA spells out erfc, but leaves erf to the back end. Near zero, this is its Taylor series."""
    wide = tf.cast(x, x.dtype if x.dtype.size > 2 else tf.float32)
    terms = reversed(range(13 if x.dtype == tf.float64 else 7))
    factors = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in terms]
    series = wide * tf.math.polyval([tf.constant(c, wide.dtype) for c in factors], wide * wide)
    far = tf.sign(wide) * (1 - tf.math.erfc(tf.abs(wide)))
    return tf.cast(tf.where(tf.abs(wide) < 0.5, series, far), x.dtype)


def _amsgrad(_: Operation, *inputs: Tensor) -> Tensor:
    *handles, power1, power2, rate, beta1, beta2, epsilon, gradient = inputs
    x, m, v, most = (tf.raw_ops.ReadVariableOp(resource=x, dtype=rate.dtype) for x in handles)
    m += (gradient - m) * (1 - beta1)
    v += (gradient * gradient - v) * (1 - beta2)
    most = tf.maximum(most, v)
    x -= m * (rate * tf.sqrt(1 - power2) / (1 - power1)) / (tf.sqrt(most) + epsilon)
    for handle, value in zip(handles, (x, m, v, most), strict=True):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return []


def _bins(op: Operation) -> Any:
    """Their number, if it is fixed. `tf.math.bincount` has it as min(most, max(least, largest + 1))."""
    size = op.inputs[1]
    if size.op.type == "Minimum" and (inner := size.op.inputs[1].op).type == "Maximum":
        most, least = (tf.get_static_value(x.inputs[0]) for x in (size.op, inner))
        return most if most == least else None
    return tf.get_static_value(size)


def _bincount(op: Operation, numbers: Tensor, _: Tensor, weights: Tensor) -> Tensor:
    """A matrix is counted row by row. Weights that are empty stand for ones."""
    bins, is_dense = int(_bins(op)), op.type == "DenseBincount"
    rows = tf.shape(numbers)[: tf.rank(numbers) - 1 if is_dense else 0]
    count, size = tf.reduce_prod(rows), tf.size(numbers)
    numbers = tf.reshape(numbers, [count, -1])
    places = tf.range(count)[:, None] * bins + tf.cast(numbers, tf.int32)
    weights = tf.concat([tf.reshape(weights, [-1]), tf.ones([size], weights.dtype)], 0)[:size]
    places = tf.reshape(tf.where(numbers < bins, places, -1), [-1])
    sums = tf.math.unsorted_segment_sum(weights, places, count * bins)
    sums = tf.sign(sums) if is_dense and op.get_attr("binary_output") else sums
    return tf.reshape(sums, tf.concat([rows, [bins]], 0))


def _gather_nd_of_variable(op: Operation, handle: Tensor, indices: Tensor) -> Tensor:
    values = tf.raw_ops.ReadVariableOp(resource=handle, dtype=op.outputs[0].dtype)
    return tf.raw_ops.GatherNd(params=values, indices=indices)


def _in_place(scatter: Callable[..., Tensor]) -> Rule:
    """TensorFlow's CTC loss fills its tables with these, whose row numbers wrap around."""
    return lambda _, x, rows, new: scatter(x, rows[:, None] % tf.shape(x)[0], new)


def _pass_on(_: Operation, x: Tensor) -> Tensor:
    return x


def _zeros(op: Operation, shape: Tensor) -> Tensor:
    return tf.zeros(shape, op.outputs[0].dtype)


RULES: dict[str, Rule] = {
    "StatelessRandomGetKeyCounter": lambda _, *inputs: random.key_and_counter(*inputs),
    "IsVariableInitialized": lambda *_: tf.constant(True),  # Or the session would run instead.
    "ResourceGatherNd": _gather_nd_of_variable,
    "Empty": _zeros,
    "InplaceUpdate": _in_place(tf.tensor_scatter_nd_update),
    "InplaceAdd": _in_place(tf.tensor_scatter_nd_add),
    "PlaceholderWithDefault": _pass_on,  # So that a branch on it is chosen while tracing.
    "DisableCopyOnRead": lambda *_: [],
    # Their guards are all that is left of these.
    "Assert": lambda *_: [],
    **dict.fromkeys(("CheckNumerics", "CheckNumericsV2"), _pass_on),
    "Erf": _erf,
    "ResourceApplyAdamWithAmsgrad": _amsgrad,
    **corrections.RULES,
    **images.RULES,
}
