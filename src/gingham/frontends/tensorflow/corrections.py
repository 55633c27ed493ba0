"""Operations that XLA has, but with other answers than TensorFlow's CPU for some inputs.

Each rule takes the operation and then its inputs, and gives the CPU's answer.
"""

from collections.abc import Callable

from gingham.frontends.tensorflow import private
from gingham.frontends.tensorflow.private import Operation, Tensor, tf

SELU_SCALE, SELU_SCALE_ALPHA = 1.0507009873554805, 1.7580993408473768
TIE = 1e-5
"""So near a maximum, the CPU takes a value for it."""


def _as_in_xla(op: Operation, *inputs: Tensor) -> Tensor:
    return private.copy(op, inputs)[0]


def _keeping_zeros(op: Operation, y: Tensor, gradient: Tensor) -> Tensor:
    """A gradient of zero stays zero, even through the square root of zero."""
    y = tf.math.conj(y)
    is_rsqrt = op.type == "RsqrtGrad"  # XLA's order overflows in half precision.
    result = -0.5 * (gradient * y) * (y * y) if is_rsqrt else _as_in_xla(op, y, gradient)
    return tf.where(tf.equal(gradient, 0), gradient, result)


def _shift(op: Operation, x: Tensor, distance: Tensor) -> Tensor:
    last = tf.constant(8 * x.dtype.size - 1, x.dtype)
    return _as_in_xla(op, x, tf.maximum(tf.minimum(distance, last), tf.zeros_like(last)))


def _floor_divide(op: Operation, x: Tensor, y: Tensor) -> Tensor:
    """The quotient is rounded to its own type first."""
    return tf.floor(x / y) if x.dtype.is_floating else _as_in_xla(op, x, y)


def _bucketize(op: Operation, x: Tensor) -> Tensor:
    """A NaN is in the last bucket."""
    x = x if x.dtype.is_floating else tf.cast(x, tf.float32)
    is_below = x[..., None] < tf.constant(op.get_attr("boundaries"), x.dtype)
    return tf.reduce_sum(tf.cast(~is_below, tf.int32), -1)


def _euclidean_norm(op: Operation, *inputs: Tensor) -> Tensor:
    """Over no axes, XLA leaves the signs."""
    norm = _as_in_xla(op, *inputs)
    return norm if norm.dtype.is_unsigned else tf.cast(tf.abs(norm), norm.dtype)


def _cross_entropy(_: Operation, logits: Tensor, labels: Tensor) -> list[Tensor]:
    """XLA passes over an infinite logit whose label is zero."""
    logarithms = tf.nn.log_softmax(logits)
    return [-tf.reduce_sum(labels * logarithms, -1), tf.exp(logarithms) - labels]


def _top_k(op: Operation, x: Tensor, k: Tensor) -> list[Tensor]:
    """The two zeros are a tie."""
    return private.copy(op, [tf.where(tf.equal(x, 0), tf.zeros_like(x), x), k])


def _in_top_k(op: Operation, scores: Tensor, labels: Tensor, k: Tensor) -> Tensor:
    exists = (labels >= 0) & (labels < tf.shape(scores, labels.dtype)[1])
    return _as_in_xla(op, scores, labels, k) & exists & tf.reduce_all(tf.math.is_finite(scores), 1)


def _slice_gradient(op: Operation, shape: Tensor, *inputs: Tensor) -> Tensor:
    """For an empty slice that runs backwards, XLA gives too many zeros."""
    return tf.slice(_as_in_xla(op, shape, *inputs), tf.zeros_like(shape), shape)


def _max_pool(op: Operation, x: Tensor, *window: Tensor) -> Tensor:
    return tf.maximum(_as_in_xla(op, x, *window), tf.constant(x.dtype.min, x.dtype))


def _max_pool_3d_gradient(op: Operation, x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
    """XLA and oneDNN give a window's gradient to its first maximum, and the plain kernel to each.
    So every element is held against the maxima of all the windows that it is in."""
    if private.uses_onednn():
        return _as_in_xla(op, x, y, gradient)
    for axis in reversed(range(5)):
        size, stride = (op.get_attr(name)[axis] for name in ("ksize", "strides"))
        length, count = tf.shape(x)[axis], tf.shape(y)[axis]
        missing = tf.maximum((count - 1) * stride + size - length, 0)
        places = tf.range(length)[:, None] + missing // 2
        windows = places // stride - tf.range(-(-size // stride))
        covers = (windows >= 0) & (windows < count) & (places < windows * stride + size)
        padding = [[0, int(n == axis)] for n in range(9 - axis)]
        y, gradient = (
            tf.gather(tf.pad(z, padding), tf.where(covers, windows, count), axis=axis)
            for z in (y, gradient)
        )
        x = tf.expand_dims(x, axis + 1)
    return tf.reduce_sum(gradient * tf.cast(tf.abs(x - y) < TIE, x.dtype), [1, 3, 5, 7, 9])


def _normal_quantile(_: Operation, p: Tensor) -> Tensor:
    """XLA goes by way of 2p - 1, which loses the lower tail."""
    return tf.where((p >= 0) & (p <= 1), private.normal_quantile(p), float("nan"))


RULES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("SqrtGrad", "RsqrtGrad", "ReciprocalGrad"), _keeping_zeros),
    # The CPU multiplies where XLA selects, and so keeps a NaN.
    "ReluGrad": lambda _, gradient, x: gradient * tf.cast(x > 0, x.dtype),
    "Relu6Grad": lambda _, gradient, x: gradient * tf.cast((x > 0) & (x < 6), x.dtype),
    # They take the other side at zero.
    "EluGrad": lambda _, gradient, y: tf.where(y < 0, gradient * (y + 1), gradient),
    "SeluGrad": lambda _, gradient, y: (
        gradient * tf.where(y >= 0, tf.constant(SELU_SCALE, y.dtype), y + SELU_SCALE_ALPHA)
    ),
    **dict.fromkeys(("LeftShift", "RightShift"), _shift),
    **dict.fromkeys(("MaxPool", "MaxPoolV2"), _max_pool),
    "Bucketize": _bucketize,
    "ClipByValue": lambda _, x, low, high: tf.maximum(tf.minimum(x, high), low),
    "ConjugateTranspose": lambda _, x, order: tf.transpose(tf.math.conj(x), order),
    "EuclideanNorm": _euclidean_norm,
    "FloorDiv": _floor_divide,
    "InTopKV2": _in_top_k,
    "MaxPool3DGrad": _max_pool_3d_gradient,
    "Ndtri": _normal_quantile,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "StridedSliceGrad": _slice_gradient,
    "TopKV2": _top_k,
}
