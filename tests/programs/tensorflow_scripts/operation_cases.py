"""Edge inputs for each of TensorFlow's operations. A case is a function and its arguments."""

import functools
import inspect
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from ml_dtypes import bfloat16
from scenario import normal

CASES = defaultdict(list)
NAN, INF = np.nan, np.inf


@dataclass
class Variable:
    value: np.ndarray


def f(*values):
    return np.float32(values)


def i(*values):
    return np.int32(values)


def positive(*shape):
    return np.abs(normal(*shape)) + 0.1


def tied(*shape):
    return np.round(normal(*shape))


def spoiled(x, *values):
    """With these in some places."""
    x = x.copy()
    x.flat[np.linspace(1, x.size - 2, len(values)).astype(int)] = values
    return x


def complex_normal(*shape):
    return (normal(*shape) + 1j * normal(2, *shape)[0]).astype(np.complex64)


def call_raw(name, options, *inputs):
    function = getattr(tf.raw_ops, name)
    names = [x for x in inspect.signature(function).parameters if x not in options]
    inputs = [x.handle if isinstance(x, tf.Variable) else x for x in inputs]
    results = function(**dict(zip(names, inputs, strict=False)), **options)
    return [] if results is None or isinstance(results, tf.Operation) else results


def raw(names, *rows, **options):
    """Each row has the inputs of one call. A single array stands for a row of one."""
    for name in names.split():
        for row in rows:
            function = functools.partial(call_raw, name, options)
            CASES[name].append((function, row if isinstance(row, tuple) else (row,)))


def through(names, function, *rows):
    """For operations that need others around them. The cases are filed under the first name."""
    first, *others = names.split()
    CASES[first] += [(function, row if isinstance(row, tuple) else (row,)) for row in rows]
    for name in others:
        CASES.setdefault(name, [])


def with_gradient(function):
    def both(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x, *rest)
            weighted = y * tf.reshape(tf.cast(tf.range(tf.size(y)) % 5 + 1, y.dtype), tf.shape(y))
        return y, tf.convert_to_tensor(tape.gradient(weighted, x))

    return both


def with_two_gradients(function):
    return with_gradient(lambda x: with_gradient(lambda x: function(x) ** 2)(x)[1])


# Elementwise: each operation gets every type that the CPU has a kernel for.

EDGES = f(
    NAN, INF, -INF, 0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 6, -7, 0.3, 1e-3, 1e-9, 30, -100, 3e4
)
FLOATS = [EDGES, EDGES.astype(np.float64), EDGES.astype(np.float16), EDGES.astype(bfloat16)]
WHOLE = np.array([0, 1, -1, 2, 3, -3, 7, -8, 31, 32, 33, 64, 100])
INTEGERS = [
    np.array([*WHOLE.astype(x), np.iinfo(x).min + 1, np.iinfo(x).max], x)
    for x in (np.int32, np.int64, np.int8, np.uint8, np.uint32)
]
# Poles and branch cuts are left out, where C++ libraries differ among themselves.
COMPLEX = np.complex64([0.5, 1.5j + 1, -0.5, 0.5j, 0.5 + 0.25j, -3 + 2j, -0.1 - 4j])
TRUTHS = np.array([False, True])
NUMBERS = [*FLOATS, *INTEGERS, COMPLEX]


def pairs(arrays, keep=lambda y: y):
    return [tuple(np.broadcast_arrays(x[:, None], keep(x))) for x in arrays]


raw(
    """Abs Acos Acosh Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e Ceil Cos Cosh Digamma
    Elu Erfc Erfinv Exp Expm1 Floor Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p Ndtri
    Neg OnesLike PopulationCount Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh
    Snapshot Softplus Softsign Sqrt Square StopGradient PreventGradient Identity Tan Tanh ZerosLike""",
    *NUMBERS,
)
raw("Erf", EDGES, EDGES[3:].astype(np.float64))  # In float64, TensorFlow has NaN for infinity.
raw("SigmoidGrad", *pairs([x[x != 3e4] for x in FLOATS[:2]]), *pairs([COMPLEX]))
raw("LeakyRelu", EDGES, alpha=2.0)
raw("Angle ComplexAbs Conj Imag Real", COMPLEX)
raw("LogicalNot", TRUTHS)
raw("LogicalAnd LogicalOr Equal NotEqual", *pairs([TRUTHS]))
raw(
    """Add AddV2 ApproximateEqual Atan2 BitwiseAnd BitwiseOr BitwiseXor DivNoNan EluGrad Equal Greater
    GreaterEqual LeakyReluGrad LeftShift Less LessEqual Maximum Minimum Mul MulNoNan NextAfter NotEqual
    RealDiv ReciprocalGrad Relu6Grad ReluGrad RightShift RsqrtGrad SeluGrad SoftplusGrad
    SoftsignGrad SqrtGrad SquaredDifference Sub TanhGrad Xdivy Xlog1py Xlogy Complex""",
    *pairs([*FLOATS, COMPLEX]),
    *pairs(INTEGERS, lambda y: y[y != 0]),
)
raw(
    "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod",
    *pairs([*FLOATS, COMPLEX]),
    *pairs(INTEGERS, lambda y: y[y != 0]),
    (i(7, 7), i(2, 0)),
)
raw("RealDiv", (i(7, 7), i(2, 0)))
raw("Pow", *pairs([*FLOATS, COMPLEX]), *pairs(INTEGERS, lambda y: y[y >= 0]), (i(2, 2), i(1, -1)))
raw("Igamma Igammac IgammaGradA RandomGammaGrad Zeta", *pairs(FLOATS[:2]))
raw("Igamma Igammac IgammaGradA Zeta", *pairs([f(1e-3, 0.3, 1, 1.5, 6, 30)]), (f(0.5, 2), f(0, 0)))
raw("Betainc", tuple(np.meshgrid(f(0.5, 3), f(1, 20), f(0, 0.3, 1))))
raw("Polygamma", (f(0, 1, 2, 5)[:, None], f(1e-3, 0.3, 1, 6, 30)))
raw("Polygamma", (f(0, 1, 2, 0.5, -1)[:, None], EDGES))
raw("Betainc", tuple(np.meshgrid(f(0, 0.5, 3, -1), f(0, 1, 20), f(0, 0.3, 1, 2, NAN))))
raw("ClipByValue", (EDGES, f(-1)[0], f(2)[0]), (EDGES, f(2)[0], f(-1)[0]), (EDGES, -EDGES, EDGES))
raw("Select SelectV2", (EDGES > 0, EDGES, -EDGES), (TRUTHS, normal(2, 2), tied(2, 2)))
raw("AddN", [EDGES, EDGES[::-1], EDGES])
raw("Equal NotEqual", (normal(2), normal(3)), incompatible_shape_error=False)
for kind in (
    tf.float32,
    tf.float16,
    tf.bfloat16,
    tf.int32,
    tf.int64,
    tf.uint8,
    tf.bool,
    tf.complex64,
):
    # C++ leaves open what becomes of a float that the integer cannot hold.
    raw("Cast", *INTEGERS, TRUTHS, COMPLEX[:2], f(0, -0.0, 0.9, -0.9, 1.5, 2.5, 100.7), DstT=kind)
for kind in (tf.float16, tf.bfloat16, tf.float64, tf.bool):
    raw("Cast", EDGES, DstT=kind)
raw("Cast", normal(9), DstT=tf.bfloat16, Truncate=True)
raw("Bitcast", EDGES, INTEGERS[1], type=tf.int32)
raw("Bucketize", EDGES, INTEGERS[0], boundaries=[-1, 0, 0, 2.5])
raw("ToBool", f(0)[0], f(NAN)[0], f(), f(0, 0))
raw("CheckNumerics CheckNumericsV2", f(1, 2), f(1, NAN), f(INF, 1), message="")
through("Assert", lambda x: [tf.Assert(x > 0, [x]), x][1], f(1)[0], f(0)[0])

# Reductions, scans and orders

M, EMPTY, ODD = normal(4, 6), normal(0, 3), spoiled(normal(4, 6), NAN, INF, -INF)
# Whether a NaN or an infinity spreads to a maximum's neighbours depends on the CPU's instructions.
MASKED_OUT = spoiled(normal(4, 6), -INF, -INF)
ALL_INFINITE = f([-INF, -INF], [INF, INF])
for keep in (False, True):
    rows = [(M, i(0)), (M, i(-1, 0)), (M, i()), (ODD, i(1)), (EMPTY, i(0)), (ALL_INFINITE, i(1))]
    rows += [(i([1, -8], [2, 3]), i(1)), (M, i(2)), (M, i(0, 0)), (np.uint8([200, 100, 7]), i(0))]
    raw("Sum Prod Min Max Mean EuclideanNorm", *rows, keep_dims=keep)
raw("All Any", (M > 0, i(0)), (EMPTY > 0, i(0)))
raw(
    "ArgMax ArgMin",
    *((x, i(1)[0]) for x in (tied(4, 6), ODD, ALL_INFINITE, M > 0)),
    (EMPTY, i(0)[0]),
)
for exclusive in (False, True):
    rows = [(x, i(-1)[0]) for x in (M, ODD, EMPTY, ALL_INFINITE)]
    options = {"exclusive": exclusive, "reverse": exclusive}
    raw("Cumsum Cumprod", *rows, **options)
    raw("CumulativeLogsumexp", rows[0], (MASKED_OUT, i(0)[0]), *rows[2:], **options)
raw("L2Loss", M, ODD, EMPTY)
raw("Softmax LogSoftmax", M * 50, MASKED_OUT, EMPTY, ALL_INFINITE)
MASKED = f([0, -INF, 1], [500, -500, 0], [NAN, 0, 0])
raw(
    "SoftmaxCrossEntropyWithLogits",
    (M, positive(4, 6)),
    (MASKED, np.eye(3, dtype="f4")),
    (M, M[:1]),
)
raw(
    "SparseSoftmaxCrossEntropyWithLogits",
    *((MASKED, x) for x in (i(0, 1, 2), i(1, 0, 0), i(0, 3, 0), i(-1, 0, 0))),
)
raw(
    "TopKV2",
    *((x, i(3)[0]) for x in (tied(4, 6), i(3, -1, 3, 9), f(0, -0.0, 0, -INF, INF), normal(2))),
)
raw("ApproxTopK", M, k=2)
raw(
    "InTopKV2",
    (tied(4, 6), i(0, 1, 2, 5), i(2)[0]),
    (ODD, i(0, 1, 2, 5), i(2)[0]),
    (M, i(-1, 6, 0, 1), i(6)[0]),
)
raw("LowerBound UpperBound", (f([-INF, 0, 1, 1, 2.5]), EDGES[None]), (i([1, 1, 4]), i([0, 1, 5])))
raw("InvertPermutation", i(2, 0, 1), i(0, 0, 1), i(0, 3, 1))

# Shapes and copies

T = normal(2, 3, 4)
raw("Shape Size Rank", T, EMPTY)
raw("ShapeN IdentityN", [T, EMPTY])
raw("EnsureShape", T, M, shape=[2, None, 4])
raw("PlaceholderWithDefault", T, shape=None)
raw("Reshape", (T, i(-1, 4)), (T, i(5, -1)), (EMPTY, i(3, -1)))
raw("ExpandDims", (T, i(-1)[0]), (T, i(5)[0]))
raw("Squeeze", T[:1], T, axis=[0])
raw(
    "Transpose ConjugateTranspose",
    (T, i(2, 0, 1)),
    (complex_normal(2, 3), i(1, 0)),
    (T, i(0, 0, 1)),
)
raw("BroadcastTo", (M[:1], i(2, 3, 6)), (M, i(8, 6)))
raw("BroadcastArgs BroadcastGradientArgs", (i(2, 1, 3), i(5, 1)), (i(1, 1), i(1, 1)), (i(2), i(3)))
raw("Tile", (M, i(2, 0)), (M, i(1, 3)), (M, i(-1, 1)))
raw("Fill", (i(2, 0), f(NAN)[0]), (i(2), i(3)[0]), (i(-1), i(3)[0]))
raw("Empty", i(2, 3), dtype=tf.float32, init=True)
raw("Range", tuple(f(0, 1, 0.1)), tuple(i(5, -2, -3)), tuple(i(0, 3, 0)), tuple(i(3, 0, 1)))
raw("LinSpace", (*f(-1, 2), i(7)[0]), (*f(-1, 2), i(1)[0]), (*f(-1, 2), i(0)[0]))
raw("Pack", [M, ODD], [M, EMPTY], axis=-1)
raw("Unpack", T, M, num=3, axis=1)
raw("ConcatV2", ([M, ODD, normal(4, 0)], i(-1)[0]), ([M, EMPTY], i(0)[0]))
raw("Concat", (i(1)[0], [M, ODD]))
raw("ConcatOffset", (i(1)[0], [i(2, 3), i(2, 5)]))
raw("Split", (i(1)[0], M), (i(0)[0], M), num_split=3)
raw("SplitV", (M, i(0, -1, 2), i(1)[0]), (M, i(1, 1, 1), i(1)[0]), num_split=3)
raw("Pad", (M, i([0, 2], [1, 0])), (EMPTY, i([1, 1], [0, 0])), (M, i([-1, 0], [0, 0])))
raw("PadV2", (M, i([0, 2], [1, 0]), f(-INF)[0]))
for mode in ("REFLECT", "SYMMETRIC"):
    raw(
        "MirrorPad",
        (M, i([3, 2], [0, 5])),
        (M, i([4, 0], [0, 0])),
        (M, i([5, 0], [0, 0])),
        mode=mode,
    )
    raw("MirrorPadGrad", (normal(9, 7), i([3, 2], [0, 2])), mode=mode)
raw("Reverse", (M, TRUTHS))
raw("ReverseV2", (T, i(-1, 0)), (T, i(0, 0)))
raw("ReverseSequence", (T, i(0, 3)), (T, i(2, 4)), (T, i(-1, 1)), seq_dim=1)
raw("Roll", (T, i(-7, 1, 2), i(2, 0, -1)), (EMPTY, i(1), i(0)))
raw(
    "OneHot",
    (i(0, 3, -1, 2), i(3)[0], *f(INF, -1)),
    (np.uint8([0, 255]), i(3)[0], *i(1, 0)),
    axis=0,
)
raw("UnravelIndex", (i(0, 5, 11), i(3, 4)), (i(12), i(3, 4)))
raw("DataFormatDimMap", i(0, 3, -1, -4))
raw("DataFormatVecPermute", i(1, 2, 3, 4), i(1, 2))
raw("Diag", f(1, INF, NAN), M)
raw("DiagPart MatrixDiagPart", ODD[:, :4], M)
raw("MatrixDiag", ODD)
raw("MatrixSetDiag", (ODD, normal(4)))
raw("MatrixBandPart", (ODD, *i(1, -1)), (ODD, *i(0, 0)), (ODD, *i(9, 0)))
for band, rows in ((i(1), ()), (i(-1, 1), (3,))):
    raw("MatrixDiagPartV2 MatrixDiagPartV3", (ODD, band, f(9)[0]))
    raw("MatrixDiagV2 MatrixDiagV3", (normal(*rows, 4), band, *i(-1, -1), f(9)[0]))
    raw("MatrixSetDiagV2 MatrixSetDiagV3", (ODD, normal(*rows, 4), band))
IMAGES = normal(2, 4, 6, 4)
raw("SpaceToDepth DepthToSpace", IMAGES, T, block_size=2)
raw("SpaceToBatch", (IMAGES, i([1, 1], [0, 2])), block_size=2)
raw("BatchToSpace", (normal(4, 2, 3, 1), i([1, 0], [0, 2])), block_size=2)
raw("SpaceToBatchND", (IMAGES, i(3), i([1, 1])), (IMAGES, i(3), i([0, 0])))
raw("BatchToSpaceND", (IMAGES, i(2), i([1, 2])))

# Indices: good ones, repeated ones, one too large and one below zero

ROWS = [i(3, 0, 1), i(2, 2, 2), i(0, 4, 1), i(0, -1, 1), i(0, 2**31 - 1, 1)]
PLACES = [
    i([3, 5], [0, 0], [1, 2]),
    i([1, 1], [1, 1], [1, 1]),
    i([0, 6], [0, 0], [1, 2]),
    i([-1, 0], [0, 0], [1, 2]),
]
UPDATES = spoiled(positive(3, 6), -2, INF)
raw("Gather", *((ODD, x) for x in ROWS))
raw(
    "GatherV2",
    *((ODD, x, i(0)[0]) for x in ROWS),
    (M, np.int64([2**32]), i(-1)[0]),
    (EMPTY, i(), i(0)[0]),
)
raw("GatherV2", (M, i(5, 0, 1, 1), i(1)[0]), (M, i(6, 0, 1, 1), i(1)[0]), batch_dims=1)
raw("ResourceGather", *((Variable(ODD), x) for x in ROWS), dtype=tf.float32)
raw(
    "ResourceGather",
    (Variable(M), i(5, 0, 1, 1)),
    (Variable(M), i(6, 0, 1, 1)),
    batch_dims=1,
    dtype=tf.float32,
)
raw("GatherNd", *((ODD, x) for x in (*PLACES, i(1, 2), i([2]), i([]))))
raw("GatherNd", (M, PLACES[2]), bad_indices_policy="IGNORE")
raw("ResourceGatherNd", *((Variable(ODD), x) for x in PLACES), dtype=tf.float32)
raw(
    "ScatterNd",
    *((x, UPDATES[:, 0], i(4, 6)) for x in PLACES),
    (ROWS[0][:, None], UPDATES, i(4, 6)),
)
for kind in "Update Add Sub Min Max".split():
    raw(
        f"TensorScatter{kind}",
        *((M, x, UPDATES[:, 0]) for x in PLACES),
        (M, ROWS[1][:, None], UPDATES),
    )
    raw(f"ResourceScatterNd{kind}", *((Variable(M), x, UPDATES[:, 0]) for x in PLACES))
for kind in "Update Add Sub Mul Div Min Max".split():
    raw(
        f"ResourceScatter{kind}",
        *((Variable(M), x, UPDATES) for x in ROWS),
        (Variable(M), ROWS[1], f(2)[0]),
    )
raw("ResourceScatterDiv", (Variable(i(4, 4)), i(0), i(0)))
for kind in "Sum Prod Min Max".split():
    raw(
        f"UnsortedSegment{kind}",
        *((UPDATES, x, i(4)[0]) for x in ROWS),
        (i(1, 2, 3), ROWS[1], i(4)[0]),
    )
for options in ({"binary_output": True}, {"weights": UPDATES[:2, :3]}, {}):
    function = functools.partial(tf.math.bincount, minlength=4, maxlength=4, axis=-1, **options)
    through("DenseBincount", function, *(np.stack([x, ROWS[1]]) for x in ROWS))
through("Bincount", lambda x: tf.raw_ops.Bincount(arr=x, size=4, weights=f()), *ROWS, PLACES[0])
raw("InplaceUpdate InplaceAdd", *((M.copy(), x, UPDATES) for x in ROWS[:4]))
raw("DynamicStitch ParallelDynamicStitch", ([i(0, 2), i(1)], [M[:2], ODD[:1]]), ([i(-1)], [M[:1]]))
raw("DynamicStitch", ([i(0, 1), i(1)], [M[:2], ODD[:1]]))
for checks in (True, False):
    rows = [(x, i(4, 6), f(1, 2, 3), f(9)[0]) for x in (PLACES[0][[1, 2, 0]], *PLACES)]
    raw("SparseToDense", *rows, (i(1, 3), i(5), f(2)[0], f(0)[0]), validate_indices=checks)
raw("Slice", *((M, x, i(2, 3)) for x in (i(2, 3), i(3, 0), i(0, -1))), (M, i(4, 1), i(-1, -1)))
for subscript in (
    lambda x, n: x[n],
    lambda x, n: x[None, ..., n],
    lambda x, n: x[::-1, n, 1:],
    lambda x, n: x[:, n:],
    lambda x, n: x[..., n::-2],
):
    rows = [(T, i(n)[0]) for n in (1, -2, 2, 3, 4, -5)]
    through("StridedSlice StridedSliceGrad", with_gradient(subscript), *rows)
for n in (1, -4, 4):
    rows = (i(n), i(n + 1), i(1), normal(6))
    raw("TensorStridedSliceUpdate", (M, *rows), shrink_axis_mask=1)
    raw("ResourceStridedSliceAssign", (Variable(M), *rows), shrink_axis_mask=1)

# Lists


def array(size, **options):
    return tf.TensorArray(tf.float32, size, **options)


def recurrence(x, steps):
    def step(n, state, seen):
        state = tf.tanh(state * x[n] + 1)
        return n + 1, state, seen.write(n, state)

    return tf.while_loop(lambda n, *_: n < steps, step, (0, x[0], array(4, element_shape=[6])))[
        2
    ].stack()


def pushed(x, most):
    def step(n, items):
        return n + 1, tf.raw_ops.TensorListPushBack(input_handle=items, tensor=x[n] * 2)

    items = tf.raw_ops.EmptyTensorList(
        element_shape=[6], max_num_elements=most, element_dtype=x.dtype
    )
    items = tf.while_loop(lambda n, _: n < 2, step, (0, items))[1]
    stacked = tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=-1, element_dtype=x.dtype
    )
    return stacked, tf.raw_ops.TensorListLength(input_handle=items)


def of_list(name, x, *rest, **options):
    items = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=[6])
    return call_raw(name, options, items, *rest)


def list_of(name, x, *rest, **options):
    return tf.raw_ops.TensorListStack(
        input_handle=of_list(name, x, *rest, **options), element_shape=-1, element_dtype=x.dtype
    )


ITEMS = [(M, i(n)[0]) for n in (0, 3, 4, -1)]
FLOAT = {"element_shape": -1, "element_dtype": tf.float32}
through(
    "TensorListGetItem TensorListFromTensor",
    functools.partial(of_list, "TensorListGetItem", **FLOAT),
    *ITEMS,
)
through(
    "TensorListGather",
    functools.partial(of_list, "TensorListGather", **FLOAT),
    *((M, x) for x in ROWS),
)
through(
    "TensorListElementShape",
    functools.partial(of_list, "TensorListElementShape", shape_type=tf.int32),
    M,
)
for grows in (False, True):
    function = functools.partial(list_of, "TensorListSetItem", resize_if_index_out_of_bounds=grows)
    through(
        "TensorListSetItem TensorListStack",
        function,
        *((*x, ODD[0]) for x in ITEMS),
        (*ITEMS[0], f(1)),
    )
through("TensorListConcatV2", lambda x: array(2).unstack(x).concat(), T)
through(
    "TensorListConcatV2",
    lambda x: array(2, infer_shape=False).write(0, x).write(1, x[:1]).concat(),
    M,
)
through(
    "TensorListSplit",
    lambda x, n: array(2, infer_shape=False).split(x, n).read(1),
    (M, i(2, 2)),
    (M, i(1, 3)),
)
through(
    "TensorListReserve TensorListPopBack",
    with_gradient(recurrence),
    *((M, i(n)[0]) for n in (4, 2, 5)),
)
through(
    "TensorListPushBack EmptyTensorList TensorListLength",
    pushed,
    *((M, i(n)[0]) for n in (2, 5, -1, 1)),
)

# Linear algebra and transforms

SQUARE, SINGULAR = normal(2, 3, 3), f([1, 2, 3], [2, 4, 6], [0, 1, 5])
DEFINITE = SQUARE @ SQUARE.transpose(0, 2, 1) + np.eye(3, dtype="f4")
raw("MatMul SparseMatMul", (M, ODD), (normal(3, 0), normal(2, 0)), (M, EMPTY), transpose_b=True)
raw("MatMul", (i([1, 2**30]), i([3], [4])))
raw(
    "BatchMatMul BatchMatMulV2",
    (SQUARE, T),
    (complex_normal(2, 3, 3),) * 2,
    (SQUARE[:1], T),
    adj_x=True,
)
raw("BatchMatMulV3", (SQUARE, T), Tout=tf.float32)
raw("BatchMatMulV3", (np.int8([[100, 100]]), np.int8([[100], [-3]])), Tout=tf.int32)
for equation, operands in (
    ("...ij,...jk->...ki", [SQUARE, T]),
    ("aii->ai", [SQUARE]),
    ("ij,kl->i", [M, M]),
):
    raw("Einsum", operands, equation=equation)
raw("Cross", (SQUARE, DEFINITE))
raw("Cholesky", DEFINITE, np.tril(DEFINITE))
# Where the factorisation fails, TensorFlow leaves the upper triangle uninitialised.
through(
    "Cholesky",
    lambda x: tf.linalg.band_part(tf.linalg.cholesky(x), -1, 0),
    SINGULAR,
    np.stack([DEFINITE[0], -DEFINITE[0]]),
)
raw("MatrixDeterminant LogMatrixDeterminant", SQUARE, SINGULAR, SINGULAR * 0, normal(0, 0))
for adjoint in (False, True):
    raw("MatrixInverse", SQUARE, SINGULAR, SINGULAR * 0, adjoint=adjoint)
    raw("MatrixSolve", (SQUARE, T), (SINGULAR, T[0]), (SINGULAR, SINGULAR), adjoint=adjoint)
    raw("MatrixTriangularSolve", (SQUARE, T), (SINGULAR * 0, T[0]), adjoint=adjoint, lower=adjoint)
    raw("Qr", M, M.T, SQUARE, full_matrices=adjoint)
    rows = [(f([1, 1, 0], [4, 5, 6], [0, 1, 1]), T[0]), (f([1, 1, 0], [0, 1, 6], [0, 1, 1]), T[0])]
    raw("TridiagonalSolve", *rows, partial_pivoting=adjoint)
raw("Svd", M)
raw("SelfAdjointEigV2", DEFINITE)
raw("TridiagonalMatMul", (*SQUARE[0][:, None], T[0]))
raw("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D", complex_normal(2, 3, 5))
for rank, suffix in enumerate(("", "2D", "3D"), 1):
    lengths = [i(2, 3, last)[-rank:] for last in (4, 3, 7)]
    raw(f"RFFT{suffix}", *((T, x) for x in lengths))
    raw(f"IRFFT{suffix}", *((complex_normal(2, 3, 3), x) for x in lengths))

# Networks

VOLUMES, TIES = normal(1, 4, 3, 5, 2), tied(2, 5, 6, 2)
for padding in ("SAME", "VALID"):
    options = {"strides": 2, "padding": padding}
    through(
        "Conv2D Conv2DBackpropInput Conv2DBackpropFilter",
        with_gradient(lambda x, options=options: tf.nn.conv2d(x, x[..., None], **options)),
        normal(2, 3, 4, 4)[:, :, :, :4],
    )
    through(
        "Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2",
        with_gradient(
            lambda x, p=padding: tf.nn.conv3d(x, x[0, :2, :2, :2, :, None], [1, 2, 1, 2, 1], p)
        ),
        VOLUMES,
    )
    through(
        "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter",
        with_gradient(
            lambda x, p=padding: tf.nn.depthwise_conv2d(x, x[:, :3, :4, :2], [1, 2, 2, 1], p)
        ),
        IMAGES,
    )
    raw("Conv", (IMAGES, normal(3, 2, 4, 3)), strides=[1, 2, 1, 1], padding=padding)
    for names, pool, inputs in (
        ("MaxPool MaxPoolGrad MaxPoolGradGrad", tf.nn.max_pool2d, [TIES]),
        (
            "MaxPool3D MaxPool3DGrad MaxPool3DGradGrad",
            tf.nn.max_pool3d,
            [VOLUMES, np.round(VOLUMES)],
        ),
        ("AvgPool AvgPoolGrad", tf.nn.avg_pool2d, [TIES]),
        ("AvgPool3D AvgPool3DGrad", tf.nn.avg_pool3d, [VOLUMES]),
    ):
        for size in (2, 3):
            function = functools.partial(pool, ksize=size, **options)
            through(names, with_gradient(function), *inputs)
            through(names, with_two_gradients(function), *inputs)
    window = {"ksize": [1, 2, 3, 1], "strides": [1, 2, 1, 1], "padding": padding}
    raw("MaxPool AvgPool", spoiled(TIES, INF, -INF), TIES * 0 - INF, **window)
    function = functools.partial(
        lambda x, **window: tf.raw_ops.MaxPoolV2(input=x, **window), **window
    )
    through("MaxPoolV2 MaxPoolGradV2 MaxPoolGradGradV2", with_two_gradients(function), TIES)
    patches = {
        "ksizes": [1, 2, 3, 1],
        "strides": [1, 2, 1, 1],
        "rates": [1, 1, 2, 1],
        "padding": padding,
    }
    raw("ExtractImagePatches", IMAGES, spoiled(IMAGES, INF), IMAGES.astype(np.int32), **patches)
raw(
    "Conv2D",
    (IMAGES, normal(2, 2, 2, 6)),
    (IMAGES[:0], normal(2, 2, 4, 4)),
    strides=[1] * 4,
    padding="SAME",
)
raw(
    "Conv2D",
    (IMAGES, normal(2, 2, 4, 3)),
    strides=[1] * 4,
    dilations=[1, 2, 3, 1],
    padding="EXPLICIT",
    explicit_paddings=[0, 0, 2, 0, 1, 3, 0, 0],
)
raw("BiasAdd BiasAddV1", (ODD, normal(6)), (M, normal(1)))
raw("BiasAddGrad", IMAGES, EMPTY, data_format="NHWC")
for training in (True, False):
    statistics = (normal(4), tied(4), normal(2, 4)[0], positive(4))
    for name in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
        options = {"is_training": training, "exponential_avg_factor": 0.3 if training else 1.0}

        def normalised(*inputs, name=name, options=options):
            return call_raw(name, options, *inputs)[:3]  # The others are the kernel's own business.

        through(name, normalised, (IMAGES, *statistics), (IMAGES[:1, :1, :1], *statistics))
        gradient = with_gradient(lambda *inputs, normalised=normalised: normalised(*inputs)[0])
        through(f"{name} {name.replace('Norm', 'NormGrad')}", gradient, (IMAGES, *statistics))
through("LRN LRNGrad", with_gradient(lambda x: tf.nn.lrn(x, 1, 2.0, 0.3, 0.75)), IMAGES)

# Images

PIXELS = np.stack(np.meshgrid(*[f(-0.9, -0.2, 0, 0.3, 1, 4)] * 3), -1).reshape(1, 12, 18, 3)
raw("RGBToHSV", PIXELS)
raw("HSVToRGB", PIXELS, np.abs(PIXELS).clip(0, 1))
raw("AdjustHue", *((PIXELS, f(x)[0]) for x in (0.1, -0.7, 1)))
raw("AdjustSaturation AdjustContrastv2", *((PIXELS, f(x)[0]) for x in (0, 0.4, 3, -1)))
for options in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
    for name in ("ResizeBilinear", "ResizeNearestNeighbor"):
        sizes = [i(8, 12), i(7, 5), i(2, 3), i(1, 1), i(4, 6), i(6, 9)]
        function = with_gradient(functools.partial(call_raw, name, options))
        through(f"{name} {name}Grad", function, *((IMAGES, x) for x in sizes))
        raw(
            name,
            (spoiled(IMAGES, INF, NAN), i(7, 5)),
            (np.uint8(positive(1, 3, 3, 1) * 60), i(5, 4)),
            **options,
        )
TRANSFORMS = f([0.8, -0.6, 3.3, 0.6, 0.8, -9.2, 0, 0], [5, 0, -14.5, 0, 4, -6, -0.5, 0.125])
for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST"):
    for interpolation in ("NEAREST", "BILINEAR"):
        options = {"fill_mode": mode, "interpolation": interpolation}
        rows = [(IMAGES, TRANSFORMS, i(5, 9)), (IMAGES[:, :1], TRANSFORMS[1:], i(2, 3))]
        raw("ImageProjectiveTransformV2", rows[0], **options)
        rows.append(
            (np.uint8(positive(1, 3, 3, 1) * 60), f([1, 0, 0.5, 0, 1, -1.25, 0, 0]), i(3, 3))
        )
        raw("ImageProjectiveTransformV3", *((*x, f(7)[0]) for x in rows), **options)

# Quantisation

LEVELS = np.float32(np.linspace(-3, 3, 48).reshape(12, 4))
for narrow in (False, True):
    options = {"num_bits": 4, "narrow_range": narrow}
    raw("FakeQuantWithMinMaxArgs", LEVELS, min=-1, max=2.1, **options)
    raw("FakeQuantWithMinMaxArgsGradient", (-LEVELS, LEVELS), min=-1, max=2.1, **options)
    for name, limits in (
        ("FakeQuantWithMinMaxVars", [f(-1, 2.1), f(0.5, 2), f(0, 0)]),
        (
            "FakeQuantWithMinMaxVarsPerChannel",
            [f([-1, 0, 0.5, -2], [2.1, 1, 2, -1]), f([0] * 4, [0] * 4)],
        ),
    ):
        raw(name, *((LEVELS, *x) for x in limits), **options)
        raw(f"{name}Gradient", *((-LEVELS, LEVELS, *x) for x in limits), **options)
    options["range_given"] = narrow
    rows = [(LEVELS, *f(-1, 2.1)), (LEVELS * 0, *f(0, 0)), (LEVELS, *f(1, -1))]
    raw("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", *rows, **options)
    raw("QuantizeAndDequantizeV3", *((*x, i(4)[0]) for x in rows), range_given=narrow)

# Variables and optimizers

raw("ReadVariableOp", Variable(ODD), dtype=tf.float32)
raw("VariableShape VarIsInitializedOp DisableCopyOnRead", Variable(M))
raw(
    "AssignVariableOp AssignAddVariableOp AssignSubVariableOp",
    (Variable(M), ODD),
    (Variable(M), M[0]),
)
SETTINGS = {
    "global_step": np.int64(3),
    "lr_power": f(-0.5)[0],
    "epsilon": f(1e-3)[0],
    "mg": Variable(M * 0.01),
}
for name in dir(tf.raw_ops):
    if name.startswith(("ResourceApply", "ResourceSparseApply")):
        parameters = inspect.signature(getattr(tf.raw_ops, name)).parameters
        needed = [x for x, p in parameters.items() if p.default is p.empty]
        slots = """var m v vhat accum accum_update linear ms mom gradient_accumulator
            gradient_squared_accumulator"""
        given = {x: f(0.1 + 0.07 * n)[0] for n, x in enumerate(needed)}
        given |= {
            x: Variable(positive(n + 1, 4, 6)[0]) for n, x in enumerate(slots.split())
        } | SETTINGS
        for rows in ROWS[:4] if "Sparse" in name else [None]:
            given |= dict.fromkeys(("grad", "delta"), tied(4, 6)[: 4 if rows is None else 3])
            row = tuple((given | {"indices": rows})[x] for x in needed)
            raw(name, row)
            for switch in {"use_nesterov", "multiply_linear_by_lr", "update_slots"} & set(
                parameters
            ):
                raw(name, row, **{switch: not parameters[switch].default})

# Random numbers

SEED, KEY, COUNTER, PHILOX = i(-3, 7), np.uint64([2**63 + 5]), np.uint64([2**64 - 2, 9]), i(1)[0]
raw("StatelessRandomGetKeyCounter", SEED, SEED.astype(np.int64))
for kind in (tf.float32, tf.float64, tf.float16, tf.bfloat16):
    for name in ("RandomUniform", "RandomNormal", "TruncatedNormal"):
        raw(f"Stateless{name}", (i(3, 7), SEED), (i(0), SEED), dtype=kind)
        raw(f"Stateless{name}V2", (i(3, 7), KEY, COUNTER, PHILOX), dtype=kind)
    raw("RandomUniform RandomStandardNormal TruncatedNormal", i(3, 7), dtype=kind, seed=4, seed2=-5)
for kind in (tf.int32, tf.int64, tf.uint32, tf.uint64):
    raw("StatelessRandomUniformFullInt", (i(7), SEED), dtype=kind)
    raw("StatelessRandomUniformFullIntV2", (i(7), KEY, COUNTER, PHILOX), dtype=kind)
for limits in (i(-5, 90), i(-(2**31), 2**31 - 1), np.int64([-5, 2**40]), i(3, 3)):
    raw("RandomUniformInt", (i(7), *limits), seed=4, seed2=-5)
    raw("StatelessRandomUniformInt", (i(7), SEED, *limits))
    raw("StatelessRandomUniformIntV2", (i(7), KEY, COUNTER, PHILOX, *limits))
raw("RngReadAndSkip", (Variable(np.int64([-300, 2, 3])), PHILOX, np.uint64(5)))
raw("RngSkip", (Variable(np.int64([-300, 2, 3])), np.int64(1), np.int64(5)))

# Control

through(
    "If StatelessIf",
    lambda x, n: tf.cond(n > 0, lambda: x * 2, lambda: x[n] + x),
    (M, i(1)[0]),
    (M, i(0)[0]),
    (M, i(-9)[0]),
)
through("Case StatelessCase", lambda x, n: tf.switch_case(n, [lambda: x * 2, lambda: -x]), *ITEMS)
through("While StatelessWhile", recurrence, (M, i(0)[0]))
through(
    "PartitionedCall StatefulPartitionedCall Const NoOp ControlTrigger FakeParam IsVariableInitialized",
    lambda x: tf.function(lambda: x * 2)(),
    ODD,
)
