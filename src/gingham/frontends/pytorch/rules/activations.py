"""Activation functions and their gradients. A gradient takes the one from upstream first."""

import math

from gingham.base.dtypes import DType
from gingham.frontends.pytorch.rules.pointwise import (
    clamp,
    maximum,
    minimum,
    pointwise,
)
from gingham.frontends.pytorch.rules.table import AtenOp, Value, cast, rule, wide
from gingham.graph.lowering.numerics import logistic
from gingham.graph.lowering.special import erfc, exp, log1p
from gingham.graph.tensor import Tensor, apply, where

CUBIC, SLOPE = 0.044715, math.sqrt(8 / math.pi)
"""GELU's approximation, in which (1 + tanh(y)) / 2 is the sigmoid of 2y."""


def _softplus(x: Tensor) -> Tensor:
    return maximum(x, 0) + log1p(exp(-abs(x)))  # type: ignore[no-any-return]


def _gelu_share(x: Tensor, approximation: str, precision: DType) -> Tensor:
    if approximation == "tanh":
        return logistic((x * x * (CUBIC * SLOPE) + SLOPE) * x)
    return erfc(x * -math.sqrt(0.5), precision) * 0.5


@rule()
def gelu(op: AtenOp, x: Tensor, approximation: str) -> Tensor:
    return (x := wide(x)) * _gelu_share(x, approximation, op.dtype)


@rule()
def gelu_backward(op: AtenOp, g: Tensor, x: Tensor, approximation: str) -> Tensor:
    g, x = wide(g), wide(x)
    share = _gelu_share(x, approximation, op.dtype)
    if approximation == "tanh":
        return g * (share + x * share * (1 - share) * (x * x * (3 * CUBIC * SLOPE) + SLOPE))
    scaled = x * -math.sqrt(0.5)  # As in `erfc`, so that the two share their exponential.
    return g * (share + x * exp(-(scaled * scaled)) * (1 / math.sqrt(2 * math.pi)))


def _mish_slope(x: Tensor) -> Tensor:
    share = apply("tanh", _softplus(x))
    return share + x * logistic(x) * (1 - share * share)


pointwise({
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "threshold_backward": lambda g, x, limit: where(x <= limit, 0, g),
    "hardtanh": clamp,
    "hardtanh_backward": lambda g, x, low, high: where((x <= low) | (x >= high), 0, g),
    "leaky_relu _prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda g, x, slope, _: where(x > 0, g, g * slope),
    "_prelu_kernel_backward": lambda g, x, slope: [where(x > 0, g, g * slope), where(x > 0, 0, g * x)],
    "elu": lambda x, alpha, scale, rate: (
        where(x > 0, x, apply("exponential_minus_one", x * rate) * alpha) * scale
    ),
    "silu": lambda x: x * logistic(x),
    "silu_backward": lambda g, x: g * (share := logistic(x)) * (1 + x * (1 - share)),
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "mish_backward": lambda g, x: g * _mish_slope(x),
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda g, x: where(abs(x) < 3, g / 6, 0),
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "hardswish_backward": lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)),
    "softplus": lambda x, beta, limit: where(x * beta > limit, x, _softplus(x * beta) / beta),
    "softplus_backward": lambda g, x, beta, limit: where(x * beta > limit, g, g * logistic(x * beta)),
    "log_sigmoid_forward": lambda x: [minimum(x, 0) - log1p(small := exp(-abs(x))), small],
    "log_sigmoid_backward": lambda g, x, _: g * logistic(-x),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "hardshrink_backward softshrink_backward": lambda g, x, limit: where(abs(x) <= limit, 0, g),
})  # fmt: skip


@rule()
def relu(_: AtenOp, x: Tensor) -> Tensor:
    return apply("maximum", x, 0)


@rule()
def elu_backward(
    _: AtenOp, g: Tensor, alpha: Value, scale: Value, rate: Value, is_result: bool, x: Tensor
) -> Tensor:
    g, x = wide(g), wide(x)
    alpha, scale, rate = (cast(y, x.dtype) for y in (alpha, scale, rate))
    below = x + alpha * scale if is_result else alpha * scale * exp(x * rate)
    return g * where(x <= 0, below * rate, scale)


@rule("native_dropout_backward")
def masked_and_scaled(_: AtenOp, x: Tensor, keep: Tensor, scale: Value) -> Tensor:
    return (x := wide(x)) * where(keep, cast(scale, x.dtype), 0)
