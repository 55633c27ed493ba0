"""Elementwise operations that are made of simpler ones."""

from collections.abc import Callable

import numpy as np

from gingham.base.dtypes import DType, bits, float_info, is_float, signed, unsigned, widened
from gingham.graph.lowering.reductions import reduce_with
from gingham.graph.tensor import Tensor, apply, full, iota, where


def in_wide_type(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Rounds to a narrow float once, at the end."""
    return lambda x: function(x.astype(widened(x.dtype))).astype(x.dtype)


@in_wide_type
def logistic(x: Tensor) -> Tensor:
    return 1 / (1 + apply("exponential", -x))


def is_finite(x: Tensor) -> Tensor:
    return abs(x) < np.inf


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
    return where(pattern < 0, pattern ^ int(np.iinfo(pattern.dtype).max), pattern)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """Between types of different widths, the last axis holds the narrow parts, lowest first."""
    if dtype.itemsize == x.dtype.itemsize:
        return x.bitcast(dtype)
    pattern = x.bitcast(unsigned(x.dtype))
    if dtype.itemsize < x.dtype.itemsize:
        shape = (*x.shape, x.dtype.itemsize // dtype.itemsize)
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
