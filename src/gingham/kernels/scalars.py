"""Elementwise operations with XLA's meaning at every edge, in terms of what a device surely does."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from gingham.base.dtypes import BOOL, U32, DType, bits, is_float, signed, unsigned, widened
from gingham.graph.tensor import COMPARISONS
from gingham.kernels.builder import Value
from gingham.kernels.formats import decode, encode, narrowed, storage
from gingham.kernels.own_math import OWN
from gingham.kernels.rough_math import ROUGH

LOGICAL = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and", "ne": "xor"}


def apply(
    name: str,
    operands: Sequence[Value],
    source: DType,
    dtype: DType,
    own: Collection[str],
    is_rough: bool = False,
) -> Value:
    """`source` is the last operand's type. Built-ins named in `own` are not left to the driver."""
    x = operands[-1]
    if name == "select":
        return x.k.op(name, *operands)
    if name == "convert":
        return convert(x, source, dtype)
    if name == "bitcast":
        return decode(
            _wrapped(encode(x, source).bitcast(widened(storage(dtype))), storage(dtype)), dtype
        )
    if source == BOOL:
        if name in ("eq", "lt", "le"):
            operands = [encode(operand, BOOL) for operand in operands]
        return x.k.op(LOGICAL.get(name, name), *operands)
    if name in COMPARISONS:
        return x.k.op(name, *operands)
    if not is_float(dtype):
        rule = _INTEGER.get(name)
        return narrowed(rule(dtype, *operands) if rule else x.k.op(name, *operands), dtype)
    if name in _EXACT_FLOAT:
        return _EXACT_FLOAT[name](*operands)
    if is_rough:
        return narrowed(ROUGH[name](*operands), dtype)
    return narrowed(OWN[name](*operands) if name in own else x.k.op(name, *operands), dtype)


def convert(x: Value, source: DType, dtype: DType) -> Value:
    register = widened(dtype)
    if dtype == BOOL:
        return x.ne(0)
    if source == BOOL:
        return x.choose(x.k.literal(1, register), 0)
    if source.itemsize == 1 < dtype.itemsize and is_float(dtype) and not is_float(source):
        return x.astype(register)  # A half holds every byte.
    if is_float(dtype) or not is_float(source):
        return narrowed(x.astype(register), dtype)
    info = np.iinfo(dtype)
    inside = ((x > float(info.min)) & (x < float(info.max))).choose(x, 0).astype(register)
    return (x >= float(info.max)).choose(info.max, (x <= float(info.min)).choose(info.min, inside))


def _wrapped(x: Value, dtype: DType) -> Value:
    return x if is_float(dtype) else narrowed(x, dtype)


def _round_half_away(x: Value) -> Value:
    nearest = x.k.op("round_nearest_even", x)
    return (
        x.k.op("abs", x - nearest)
        .eq(0.5)
        .choose(x + (x < 0).choose(x.k.literal(-0.5, x.dtype), 0.5), nearest)
    )


def _extreme(beats: Callable[[Value, Value], Value], zero: float) -> Callable[..., Value]:
    """A NaN wins, and so does `zero` over the zero of the other sign."""
    winning_sign = math.copysign(1, zero)

    def extreme(a: Value, b: Value) -> Value:
        if a.known is not None and b.known is None:
            a, b = b, a
        wins = beats(a, b) | a.ne(a)
        if b.known is None:
            pattern = b.bitcast(signed(b.dtype))
            wins |= a.eq(b) & (pattern < 0 if winning_sign > 0 else pattern >= 0)
        elif b.known == 0 and math.copysign(1, b.known) != winning_sign:
            wins |= a.eq(b)
        return wins.choose(a, b)

    return extreme


_EXACT_FLOAT: dict[str, Callable[..., Value]] = {
    "maximum": _extreme(Value.__gt__, 0.0),
    "minimum": _extreme(Value.__lt__, -0.0),
    "sign": lambda x: (x > 0).choose(1, (x < 0).choose(-1, x)),
    "round_nearest_afz": _round_half_away,
    "negate": lambda x: -x,
    "abs": lambda x: x.k.op("abs", x),
}


def _modular(name: str) -> Callable[..., Value]:
    """Signed overflow is undefined in C and its kin. Unsigned arithmetic wraps."""

    def wrapping(_: DType, *operands: Value) -> Value:
        register = operands[0].dtype
        return (
            operands[0]
            .k.op(name, *(x.bitcast(unsigned(register)) for x in operands))
            .bitcast(register)
        )

    return wrapping


def _division(name: str) -> Callable[..., Value]:
    """x / 0 has every bit set and x % 0 is x. The lowest integer divided by -1 is itself."""

    def divided(_: DType, a: Value, b: Value) -> Value:
        if b.known not in (None, 0, -1):
            return a.k.op(name, a, b)
        unsafe, info = b.eq(0), np.iinfo(a.dtype)
        if a.dtype.kind == "i":
            unsafe |= a.eq(info.min) & b.eq(-1)
        by_zero = a if name == "modulo" else a.k.literal(-1 if info.min else info.max, a.dtype)
        return b.eq(0).choose(by_zero, a.k.op(name, a, unsafe.choose(1, b)))

    return divided


def _as_unsigned(x: Value, dtype: DType) -> Value:
    return narrowed(x.bitcast(unsigned(x.dtype)), unsigned(dtype))


def _logical_shift(name: str) -> Callable[..., Value]:
    def shifted(dtype: DType, x: Value, amount: Value) -> Value:
        pattern = _as_unsigned(x, dtype)
        if amount.known is not None and 0 <= amount.known < bits(dtype):
            return x.k.op(name, pattern, amount.known).bitcast(x.dtype)
        amount = _as_unsigned(amount, dtype)
        moved = x.k.op(name, pattern, amount & bits(x.dtype) - 1)
        return (amount < bits(dtype)).choose(moved, 0).bitcast(x.dtype)

    return shifted


def _arithmetic_shift(dtype: DType, x: Value, amount: Value) -> Value:
    value = narrowed(x.bitcast(signed(x.dtype)), signed(dtype))
    limited = x.k.op("min", _as_unsigned(amount, dtype), bits(dtype) - 1)
    return (value >> limited.bitcast(value.dtype)).bitcast(x.dtype)


def _leading_zeros(dtype: DType, x: Value) -> Value:
    spare = bits(U32) - bits(dtype) if dtype.itemsize < 4 else 0
    return (x.k.op("count_leading_zeros", _as_unsigned(x, dtype)) - spare).bitcast(x.dtype)


_INTEGER: dict[str, Callable[..., Value]] = {
    **{name: _modular(name) for name in ("add", "subtract", "multiply", "negate")},
    "divide": _division("divide"),
    "remainder": _division("modulo"),
    "maximum": lambda _, a, b: a.k.op("max", a, b),
    "minimum": lambda _, a, b: a.k.op("min", a, b),
    "abs": lambda dtype, x: (x < 0).choose(_INTEGER["negate"](dtype, x), x),
    "sign": lambda dtype, x: x.k.op("min", x.k.op("max", x, -1 if dtype.kind == "i" else 0), 1),
    "not": lambda _, x: x.k.op("complement", x),
    "shift_left": _logical_shift("shift_left"),
    "shift_right_logical": _logical_shift("shift_right"),
    "shift_right_arithmetic": _arithmetic_shift,
    "popcnt": lambda dtype, x: x.k.op("popcnt", _as_unsigned(x, dtype)).bitcast(x.dtype),
    "count_leading_zeros": _leading_zeros,
}
