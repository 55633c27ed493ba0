"""Tests, on the device, for the inputs that TensorFlow's CPU refuses, or answers in its own way.

XLA raises no errors: it clamps an index, or drops an update. So a guard beside the operation sets a
flag. The call's results are then dropped, and TensorFlow runs the segment and raises its own error.
A guard may fire too often, which costs only time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham.frontends.tensorflow import lists, references
from gingham.frontends.tensorflow.private import Operation, Tensor, tf

Guard = Callable[..., Tensor | None]
"""Takes the operation and then its inputs. Gives truths, or None if it cannot fire."""
NEARLY_SINGULAR = 0.01
"""The share of a solution that may be rounding, before the CPU is asked for its opinion."""


def failure(op: Operation, inputs: Sequence[Any], padded: bool) -> Tensor | None:
    """`padded` says that an optimizer's rows may be filled up with the largest integer."""
    if (guard := _guard_for(op)) is None:
        return None
    names = [x.name for x in op.op_def.input_arg]
    if padded and "indices" in names:
        inputs, rows = list(inputs), inputs[place := names.index("indices")]
        inputs[place] = tf.where(tf.equal(rows, rows.dtype.max), tf.zeros_like(rows), rows)
        guard = _bad_sparse_rows if guard is _sparse_update else guard
    failed = guard(op, *inputs)
    return None if failed is None else tf.reduce_any(failed)


def has_guard(op: Operation) -> bool:
    return _guard_for(op) is not None


def bad_length(stack: lists.Stack) -> Tensor:
    return _outside(stack.length, lists.length_of(stack.handle) + 1)


def _guard_for(op: Operation) -> Guard | None:
    kind = references.with_handles(op.type) if references.is_update(op) else op.type
    return _sparse_update if "SparseApply" in kind else GUARDS.get(kind)


def _shape(x: Tensor) -> Tensor:
    return tf.raw_ops.VariableShape(input=x) if x.dtype == tf.resource else tf.shape(x)


def _outside(indices: Tensor, extent: Tensor) -> Tensor:
    indices = indices if indices.dtype == tf.int32 else tf.cast(indices, tf.int64)
    return (indices < 0) | (indices >= tf.cast(extent, indices.dtype))


def _bad_rows(op: Operation, x: Tensor, indices: Tensor, *_: Tensor) -> Tensor:
    axis = op.get_attr("batch_dims") if op.type == "ResourceGather" else 0
    return _outside(indices, _shape(x)[axis])


def _bad_places(indices: Tensor, shape: Tensor) -> Tensor:
    """A vector of indices is one place to a gather, and one row each to a scatter."""
    return _outside(indices, shape[: tf.shape(indices)[-1]])


def _bad_scatter(indices: Tensor, shape: Tensor) -> Tensor:
    return _outside(indices, shape[0]) if indices.shape.rank == 1 else _bad_places(indices, shape)


def _rows_of(op: Operation, inputs: Sequence[Tensor]) -> Tensor:
    return inputs[[x.name for x in op.op_def.input_arg].index("indices")]


def _bad_sparse_rows(op: Operation, *inputs: Tensor) -> Tensor:
    return _bad_rows(op, inputs[0], _rows_of(op, inputs))


def _sparse_update(op: Operation, *inputs: Tensor) -> Tensor:
    """The CPU updates a repeated row several times."""
    rows = tf.sort(_rows_of(op, inputs))
    return tf.concat([_bad_sparse_rows(op, *inputs), tf.equal(rows[1:], rows[:-1])], 0)


def _bad_division(op: Operation, x: Tensor, rows: Tensor, divisors: Tensor) -> Tensor:
    return tf.reduce_any(tf.equal(divisors, 0)) | _bad_rows(op, x, rows)


def _bad_stitch(op: Operation, *inputs: Tensor) -> list[Tensor]:
    return [tf.reduce_any(x < 0) for x in inputs[: op.get_attr("N")]]


def _bad_band(_: Operation, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor | None:
    return tf.stack([lower, upper]) > tf.shape(x, lower.dtype)[-2:]


def _bad_range(op: Operation, _: Tensor, low: Tensor, high: Tensor, *__: Tensor) -> Tensor | None:
    return low > high if op.get_attr("range_given") else None


def _outside_domain(op: Operation, *inputs: Tensor) -> list[Tensor]:
    """Of a special function, where each library has its own conventions."""
    *parameters, x = inputs
    tests = [x >= 0 if op.type in ("Igamma", "Igammac", "Betainc") else x > 0]
    tests += [] if op.type == "Polygamma" else [a > 0 for a in parameters]
    return [~tf.reduce_all(test) for test in (*tests, *map(tf.math.is_finite, inputs))]


def _is_known(*tensors: Tensor) -> bool:
    """XLA checks constants itself, and then fails to compile."""
    return all(tf.get_static_value(x) is not None for x in tensors)


def _bad_subscript(op: Operation, shape: Tensor, begin: Tensor) -> Tensor | None:
    """A range is clipped, but a single index must exist."""
    single, new, ellipsis = (
        op.get_attr(f"{x}_mask") for x in ("shrink_axis", "new_axis", "ellipsis")
    )
    if not single or _is_known(begin):
        return None
    entries = [n for n in range(begin.shape[0]) if ellipsis >> n & 1 or not new >> n & 1]
    failures = []
    for axis, entry in enumerate(entries):
        if single >> entry & 1 and not ellipsis >> entry & 1:
            from_end = ellipsis % (1 << entry)
            extent = tf.cast(shape[axis - len(entries) if from_end else axis], begin.dtype)
            failures.append((begin[entry] < -extent) | (begin[entry] >= extent))
    return failures


def _bad_slice(_: Operation, x: Tensor, begin: Tensor, size: Tensor) -> Tensor | None:
    if _is_known(begin):
        return None
    return (begin < 0) | (begin + tf.maximum(size, 0) > tf.shape(x, begin.dtype))


def _bad_sparse(op: Operation, indices: Tensor, shape: Tensor, *_: Tensor) -> Tensor:
    indices = tf.reshape(indices, [tf.size(indices) // tf.size(shape), tf.size(shape)])
    failed = tf.reduce_any(_outside(indices, shape))
    if not op.get_attr("validate_indices"):
        return failed
    flat = tf.reduce_sum(indices * tf.math.cumprod(shape, exclusive=True, reverse=True), 1)
    return failed | tf.reduce_any(flat[1:] <= flat[:-1])


def _bad_permutation(_: Operation, x: Tensor) -> Tensor:
    return tf.not_equal(tf.math.unsorted_segment_sum(tf.ones_like(x), x, tf.size(x)), 1)


def _bad_integer(test: Callable[[Any], Any]) -> Guard:
    """As a divisor or an exponent."""

    def guard(_: Operation, __: Tensor, y: Tensor) -> Tensor | None:
        if not y.dtype.is_integer:
            return None
        known = tf.get_static_value(y)
        return test(y) if known is None or np.any(test(known)) else None

    return guard


def _bad_item(_: Operation, handle: Tensor, index: Tensor, *__: Tensor) -> Tensor:
    return _outside(index, lists.length_of(handle))


def _nearly_singular(_: Operation, matrix: Tensor, *__: Tensor) -> Tensor:
    """The CPU finds a pivot that is exactly zero, where XLA's way leaves a tiny one."""
    size, inverse = (tf.reduce_max(tf.abs(x), [-2, -1]) for x in (matrix, tf.linalg.inv(matrix)))
    return ~(size * inverse <= NEARLY_SINGULAR / np.finfo(size.dtype.as_numpy_dtype).eps)


def _each(names: str, guard: Guard) -> dict[str, Guard]:
    return dict.fromkeys(names.split(), guard)


def _family(prefix: str, kinds: str, guard: Guard) -> dict[str, Guard]:
    return {prefix + kind: guard for kind in kinds.split()}


GUARDS: dict[str, Guard] = {
    "Assert": lambda _, holds, *__: ~holds,
    **_each("CheckNumerics CheckNumericsV2", lambda _, x: ~tf.math.is_finite(x)),
    "GatherV2": lambda _, x, indices, axis: _outside(indices, tf.shape(x)[axis]),
    **_each("Gather ResourceGather", _bad_rows),
    **_family("ResourceScatter", "Update Add Sub Mul Min Max", _bad_rows),
    **_each("GatherNd ResourceGatherNd", lambda _, x, indices: _bad_places(indices, _shape(x))),
    "ScatterNd": lambda _, indices, __, shape: _bad_scatter(indices, shape),
    **{
        prefix + kind: lambda _, x, indices, __: _bad_scatter(indices, _shape(x))
        for prefix in ("TensorScatter", "ResourceScatterNd")
        for kind in "Update Add Sub Min Max".split()
    },
    **_family(
        "UnsortedSegment",
        "Sum Prod Min Max",
        lambda _, __, ids, count: _outside(tf.maximum(ids, -1) + 1, count + 1),  # Or it is dropped.
    ),
    **_each(
        "StridedSlice TensorStridedSliceUpdate ResourceStridedSliceAssign",
        lambda op, x, begin, *_: _bad_subscript(op, _shape(x), begin),
    ),
    "StridedSliceGrad": lambda op, shape, begin, *_: _bad_subscript(op, shape, begin),
    "Slice": _bad_slice,
    "SparseToDense": _bad_sparse,
    "InvertPermutation": _bad_permutation,
    "UnravelIndex": lambda _, indices, shape: _outside(indices, tf.reduce_prod(shape)),
    "ReverseSequence": lambda op, x, lengths: _outside(
        lengths, tf.shape(x)[op.get_attr("seq_dim")] + 1
    ),
    "SparseSoftmaxCrossEntropyWithLogits": lambda _, x, labels: _outside(labels, tf.shape(x)[1]),
    **_each(
        "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod",
        _bad_integer(lambda y: (y <= 0) & (y >= 0)),
    ),
    "Pow": _bad_integer(lambda y: y < 0),
    **_family("TensorList", "GetItem SetItem Gather", _bad_item),
    **_each(
        "RandomUniformInt StatelessRandomUniformInt StatelessRandomUniformIntV2",
        lambda _, *inputs: inputs[-2] >= inputs[-1],
    ),
    **_each("MatrixInverse MatrixSolve LogMatrixDeterminant", _nearly_singular),
    **_each("Bincount DenseBincount", lambda _, numbers, *__: numbers < 0),
    **_each("DynamicStitch ParallelDynamicStitch", _bad_stitch),
    "MatrixBandPart": _bad_band,
    "ResourceScatterDiv": _bad_division,
    **_family("QuantizeAndDequantize", "V2 V3 V4", _bad_range),
    **_each(
        "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannel "
        "FakeQuantWithMinMaxVarsPerChannelGradient",
        lambda _, *inputs: inputs[-2] >= inputs[-1],
    ),
    **_each("Igamma Igammac IgammaGradA Zeta Betainc Polygamma", _outside_domain),
}
