"""Elementwise operations that are made of simpler ones."""

import math
from collections.abc import Callable

import numpy as np

from gingham.base.dtypes import (
    DType,
    bits,
    extremes,
    float_info,
    is_float,
    signed,
    unsigned,
    widened,
)
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.tensor import Tensor, apply, full, iota, where


def in_wide_type(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Rounds to a narrow float once, at the end."""
    return lambda x: function(x.astype(widened(x.dtype))).astype(x.dtype)


@in_wide_type
def logistic(x: Tensor) -> Tensor:
    return 1 / (1 + apply("exponential", -x))


@in_wide_type
def log2(x: Tensor) -> Tensor:
    """Exact at powers of two, where a user may round it up or down."""
    info, rough = float_info(x.dtype), apply("log", x) * (1 / math.log(2))
    whole = apply("round_nearest_even", rough)
    exponent = whole.astype(signed(x.dtype)) + (int(info.maxexp) - 1)
    return where((exponent << int(info.nmant)).bitcast(x.dtype).eq(x), whole, rough)


def is_finite(x: Tensor) -> Tensor:
    return abs(x.astype(widened(x.dtype))) < np.inf


def clamp(low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    return apply("minimum", apply("maximum", x, low), high)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    if is_float(base.dtype):
        return apply("power", base, exponent)
    result, square = full(base.shape, 1, base.dtype), base
    for bit in range(bits(base.dtype)):
        result = where(((exponent >> bit) & 1).eq(1), result * square, result)
        square *= square
    # A negative power of anything but 1 and -1 is a fraction, which truncates to 0.
    return where((exponent < 0) & abs(base).ne(1), 0, result)


def total_order_key(x: Tensor) -> Tensor:
    """Integers that order as -NaN < -inf < -0 < +0 < inf < NaN."""
    pattern = x.bitcast(signed(x.dtype))
    return where(pattern < 0, pattern ^ extremes(pattern.dtype)[1], pattern)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """Between types of different widths, the last axis holds the narrow parts, lowest first."""
    if bits(dtype) == bits(x.dtype):
        return x.bitcast(dtype)
    pattern = x.bitcast(unsigned(x.dtype))
    if bits(dtype) < bits(x.dtype):
        shape = (*x.shape, bits(x.dtype) // bits(dtype))
        parts = pattern.reshape(*x.shape, 1) >> iota(shape, -1, pattern.dtype) * bits(dtype)
        return parts.astype(unsigned(dtype)).bitcast(dtype)
    shifted = pattern.astype(unsigned(dtype)) << iota(x.shape, -1, unsigned(dtype)) * bits(x.dtype)
    return reduce_with("or", shifted, [x.rank - 1]).bitcast(dtype)


def reduce_precision(x: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    info, width = float_info(x.dtype), bits(x.dtype)
    pattern = x.bitcast(unsigned(x.dtype))
    if (dropped := int(info.nmant) - mantissa_bits) > 0:
        half_to_even = ((pattern >> dropped) & 1) + ((1 << dropped - 1) - 1)
        pattern = (pattern + half_to_even) >> dropped << dropped
    if exponent_bits < info.nexp:
        sign, all_ones = pattern & (1 << width - 1), (1 << int(info.nexp)) - 1
        exponent = (pattern >> int(info.nmant)) & all_ones
        bias, new_bias = all_ones // 2, (1 << exponent_bits - 1) - 1
        pattern = where(exponent > bias + new_bias, sign | (all_ones << int(info.nmant)), pattern)
        pattern = where(exponent <= bias - new_bias, sign, pattern)
    return where(x.ne(x), x, pattern.bitcast(x.dtype))
