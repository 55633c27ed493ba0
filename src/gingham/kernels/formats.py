"""How each element type is stored, and how it is held in a register.

Narrow types live in 32-bit registers, already rounded or wrapped. Half precision is done with
integer arithmetic, so it needs no support from the device.
"""

import math

from gingham.base.dtypes import BF16, BOOL, F16, F32, U8, U16, U32, DType, bits, widened
from gingham.kernels.builder import Value
from gingham.kernels.ir import INFINITY_BITS

SIGN = 0x80000000
SMALLEST_NORMAL_F16 = 2.0**-14
F16_REBIAS = (127 - 15) << 10


def storage(dtype: DType) -> DType:
    return {BOOL: U8, F16: U16, BF16: U16}.get(dtype, dtype)


def magnitude_bits(x: Value) -> Value:
    return x.bitcast(U32) & (SIGN - 1)


def with_sign_of(magnitude: Value, x: Value) -> Value:
    return (magnitude.bitcast(U32) | (x.bitcast(U32) & SIGN)).bitcast(F32)


def decode(stored: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return stored.ne(0)
    if dtype == BF16:
        return (stored << 16).bitcast(F32)
    if dtype != F16:
        return stored
    size = stored & 0x7FFF
    normal = (size >= 0x7C00).choose((size << 13) | INFINITY_BITS, (size + F16_REBIAS) << 13)
    value = (size < 0x400).choose(size.astype(F32) * 2.0**-24, normal.bitcast(F32))
    return with_sign_of(value, stored << 16)


def encode(value: Value, dtype: DType) -> Value:
    if dtype == BOOL:
        return value.choose(value.k.literal(1, U32), 0)
    if dtype == BF16:
        return value.bitcast(U32) >> 16
    if dtype != F16:
        return value
    pattern = magnitude_bits(value)
    size = pattern.bitcast(F32)
    denormal = (size < SMALLEST_NORMAL_F16).choose(size * 2.0**24, 0).astype(U32)
    special = (pattern > INFINITY_BITS).choose(value.k.literal(0x7E00, U32), 0x7C00)
    normal = (pattern >= INFINITY_BITS).choose(special, (pattern >> 13) - F16_REBIAS)
    return (size < SMALLEST_NORMAL_F16).choose(denormal, normal) | (
        (value.bitcast(U32) >> 16) & 0x8000
    )


def narrowed(value: Value, dtype: DType) -> Value:
    """Rounds or wraps a register to what `dtype` can hold."""
    if dtype == widened(dtype):
        return value
    if dtype == BF16:
        return value.ne(value).choose(math.nan, _rounded(value.bitcast(U32), 16))
    if dtype == F16:
        size = magnitude_bits(value).bitcast(F32)
        # Denormals are multiples of 2^-24, and so are the floats just above one half.
        rounded = (size < SMALLEST_NORMAL_F16).choose(
            (size + 0.5) - 0.5, _rounded(size.bitcast(U32), 13)
        )
        return value.ne(value).choose(
            value, with_sign_of((size >= 65520).choose(math.inf, rounded), value)
        )
    if dtype.kind == "u":
        return value & (1 << bits(dtype)) - 1
    spare = 32 - bits(dtype)
    return (value.bitcast(U32) << spare).bitcast(value.dtype) >> spare


def _rounded(pattern: Value, dropped: int) -> Value:
    half_to_even = ((pattern >> dropped) & 1) + ((1 << dropped - 1) - 1)
    return ((pattern + half_to_even) >> dropped << dropped).bitcast(F32)
