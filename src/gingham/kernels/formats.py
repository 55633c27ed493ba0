"""How each element type is stored, and how it is held in a register.

Narrow types live in 32-bit registers, already rounded or wrapped. Narrow floats are done with
integer arithmetic, so they need no support from the device. For float16 that takes longer than memory
does, so a device's own conversions are used where they can be trusted.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import (
    BF16,
    BOOL,
    E8M0,
    F16,
    F32,
    U8,
    U32,
    DType,
    bits,
    float_info,
    is_float,
    is_narrow_float,
    is_signed_integer,
    is_small,
    widened,
)
from gingham.kernels.builder import Value
from gingham.kernels.ir import INFINITY_BITS

SIGN = 0x80000000
MANTISSA = 23


class Minifloat(NamedTuple):
    """A sign, an exponent and a mantissa, in fewer bits than float32's. Codes are stored patterns."""

    sign: int
    mantissa: int
    tiny: float
    largest: float
    largest_code: int
    overflow: float
    """What too large a value becomes: infinity, or in a type without one NaN or the largest."""
    overflow_code: int
    nan_code: int
    """The types whose only NaN is the sign alone have no negative zero."""

    @property
    def rebias(self) -> int:
        """From its exponent to float32's, in the exponent's place."""
        return (126 + round(math.log2(self.tiny))) << self.mantissa

    @property
    def least(self) -> float:
        return self.tiny / (1 << self.mantissa)


@functools.cache
def _minifloat(dtype: DType) -> Minifloat:
    info = float_info(dtype)
    samples = np.array([info.max, np.inf, np.nan]).astype(dtype)
    largest, overflow, _ = samples.astype(float).tolist()
    largest_code, overflow_code, nan_code = samples.view(storage(dtype)).tolist()
    layout = 1 << bits(dtype) - 1, int(info.nmant), float(info.tiny)
    return Minifloat(*layout, largest, largest_code, overflow, overflow_code, nan_code)


def storage(dtype: DType) -> DType:
    if dtype == BOOL or is_small(dtype):
        return U8
    return np.dtype(f"u{dtype.itemsize}") if is_narrow_float(dtype) else dtype


def magnitude_bits(x: Value) -> Value:
    return x.bitcast(U32) & (SIGN - 1)


def with_sign_of(magnitude: Value, x: Value) -> Value:
    return (magnitude.bitcast(U32) | (x.bitcast(U32) & SIGN)).bitcast(F32)


def decode(stored: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return stored.ne(0)
    if dtype == storage(dtype):
        return stored
    if not is_float(dtype):
        return narrowed(stored.bitcast(widened(dtype)), dtype)
    value = _decode_float(stored, dtype)
    stored.k.codes[value.operand, dtype] = stored
    return value


def _decode_float(stored: Value, dtype: DType) -> Value:
    if dtype == F16 and stored.k.converts_float16:
        return stored.k.op("from_float16", stored, dtype=F32)
    if dtype == BF16:
        return (stored << 16).bitcast(F32)
    if dtype == E8M0:
        return stored.eq(0xFF).choose(math.nan, _power_of_two(stored))
    form = _minifloat(dtype)
    size = stored & form.sign - 1
    shift = MANTISSA - form.mantissa
    normal = (size + form.rebias) << shift
    if form.overflow == math.inf:
        normal = (size > form.largest_code).choose((size << shift) | INFINITY_BITS, normal)
    denormal = size.astype(F32) * form.least
    value = (size < 1 << form.mantissa).choose(denormal, normal.bitcast(F32))
    if math.isnan(form.overflow):
        is_nan = stored.eq(form.sign) if form.nan_code == form.sign else size > form.largest_code
        value = is_nan.choose(math.nan, value)
    return with_sign_of(value, stored << 32 - bits(dtype))


def encode(value: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return value.choose(value.k.literal(1, U32), 0)
    if dtype == storage(dtype):
        return value
    if not is_float(dtype):
        return value.bitcast(U32) & (1 << bits(dtype)) - 1
    if stored := value.k.codes.get((value.operand, dtype)):
        return stored
    if dtype == F16 and value.k.converts_float16:
        return value.k.op("to_float16", value, dtype=U32)
    if dtype == BF16:
        return value.bitcast(U32) >> 16
    pattern = magnitude_bits(value)
    if dtype == E8M0:
        return pattern >> MANTISSA
    form, size = _minifloat(dtype), pattern.bitcast(F32)
    denormal = (size < form.tiny).choose(size * (1 / form.least), 0).astype(U32)
    special = (pattern > INFINITY_BITS).choose(
        value.k.literal(form.nan_code, U32), form.overflow_code
    )
    normal = (pattern >> MANTISSA - form.mantissa) - form.rebias
    code = (size < form.tiny).choose(denormal, (pattern >= INFINITY_BITS).choose(special, normal))
    return code | ((value.bitcast(U32) >> 32 - bits(dtype)) & form.sign)


def narrowed(value: Value, dtype: DType) -> Value:
    """Rounds or wraps a register to what `dtype` can hold."""
    if dtype == widened(dtype):
        return value
    if dtype == F16 and value.k.converts_float16:
        return decode(value.k.op("to_float16", value, dtype=U32), dtype)
    if dtype == BF16:
        return value.ne(value).choose(math.nan, _rounded(value.bitcast(U32), 16))
    if dtype == E8M0:
        exponent = (value.bitcast(U32) + (1 << MANTISSA - 1)) >> MANTISSA
        return ((value > 0) & (exponent < 0xFF)).choose(_power_of_two(exponent), math.nan)
    if is_float(dtype):
        return _to_minifloat(value, _minifloat(dtype))
    if not is_signed_integer(dtype):
        return value & (1 << bits(dtype)) - 1
    spare = 32 - bits(dtype)
    return (value.bitcast(U32) << spare).bitcast(value.dtype) >> spare


def _to_minifloat(value: Value, form: Minifloat) -> Value:
    size = magnitude_bits(value).bitcast(F32)
    # Denormals are multiples of the least, and so are the floats just above this.
    coarse = form.least * 2.0**MANTISSA
    rounded = (size < form.tiny).choose(
        (size + coarse) - coarse, _rounded(size.bitcast(U32), MANTISSA - form.mantissa)
    )
    result = with_sign_of((rounded > form.largest).choose(form.overflow, rounded), value)
    if form.overflow == form.largest:
        return value.ne(value).choose(-0.0, result)
    if form.nan_code == form.sign:
        result = rounded.eq(0).choose(0, result)
    return value.ne(value).choose(value, result)


def _power_of_two(exponent: Value) -> Value:
    """2^(exponent - 127), the least of which is denormal."""
    return exponent.k.op("max", exponent << MANTISSA, 1 << MANTISSA - 1).bitcast(F32)


def _rounded(pattern: Value, dropped: int) -> Value:
    half_to_even = ((pattern >> dropped) & 1) + ((1 << dropped - 1) - 1)
    return ((pattern + half_to_even) >> dropped << dropped).bitcast(F32)
