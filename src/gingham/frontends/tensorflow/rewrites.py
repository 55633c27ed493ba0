"""Operations that XLA lacks, or treats otherwise than TensorFlow's CPU, in terms of others."""

from collections.abc import Callable

from gingham.frontends.tensorflow import images, private, random, references
from gingham.frontends.tensorflow.private import Operation, Tensor, tf

Rule = Callable[..., Tensor]
"""Takes the operation and then its inputs. Gives a result, or a sequence of them."""
DEDUPLICATORS = ("_deduplicate_indexed_slices", "_deduplicate_sparse_grad")


def rule_for(op: Operation) -> Rule | None:
    if op.type == "Unique":
        return _unique if any(x.name in DEDUPLICATORS for x in op.traceback or []) else None
    if "SparseApply" in op.type:
        return _sparse_update if private.xla_can_compile(_dense(op)) else None
    return RULES.get(op.type)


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


def _gather_nd_of_variable(op: Operation, handle: Tensor, indices: Tensor) -> Tensor:
    values = tf.raw_ops.ReadVariableOp(resource=handle, dtype=op.outputs[0].dtype)
    return tf.raw_ops.GatherNd(params=values, indices=indices)


def _in_place(scatter: Callable[..., Tensor]) -> Rule:
    """TensorFlow's CTC loss fills its tables with these, whose row numbers wrap around."""
    return lambda _, x, rows, new: scatter(x, rows[:, None] % tf.shape(x)[0], new)


RULES: dict[str, Rule] = {
    "StatelessRandomGetKeyCounter": lambda _, *inputs: random.key_and_counter(*inputs),
    "IsVariableInitialized": lambda *_: tf.constant(True),  # Or the session would run instead.
    "ResourceGatherNd": _gather_nd_of_variable,
    "Empty": lambda op, *shape: tf.zeros(shape[0], op.outputs[0].dtype),
    "InplaceUpdate": _in_place(tf.tensor_scatter_nd_update),
    "InplaceAdd": _in_place(tf.tensor_scatter_nd_add),
    "DisableCopyOnRead": lambda *_: [],
    # Their guards are all that is left of these.
    "Assert": lambda *_: [],
    **dict.fromkeys(("CheckNumerics", "CheckNumericsV2"), lambda _, *inputs: inputs),
    **images.RULES,
}
