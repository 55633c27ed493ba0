"""What each elementwise operation computes. Floats arrive as float64, the rest as themselves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gingham.base.dtypes import BOOL, F64, Array, DType, bits, is_float, signed, unsigned


def _divide(a: Array, b: Array) -> Any:
    if a.dtype == F64:
        return a / b
    return np.where(b == 0, ~np.zeros_like(a), (a - _remainder(a, b)) // b)


def _remainder(a: Array, b: Array) -> Any:
    return np.fmod(a, b) if a.dtype == F64 else np.where(b == 0, a, np.fmod(a, b))


def _shift(function: Callable[..., Any], typed: Callable[[DType], DType]) -> Callable[..., Any]:
    """NumPy agrees with XLA on shifts past the width, once the amount is kept non-negative."""

    def shifted(x: Array, amount: Array) -> Any:
        kind = typed(x.dtype)
        limited = np.minimum(amount.astype(unsigned(x.dtype)), bits(x.dtype))
        return function(x.astype(kind, copy=False), limited.astype(kind)).astype(
            x.dtype, copy=False
        )

    return shifted


def _population(x: Array) -> Any:
    return np.bitwise_count(x.astype(unsigned(x.dtype))).astype(x.dtype)


def _leading_zeros(x: Array) -> Any:
    smeared = x.astype(unsigned(x.dtype))
    for level in range(bits(x.dtype).bit_length() - 1):
        smeared = smeared | smeared >> (1 << level)
    return _population(~smeared).astype(x.dtype)


def _round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": _remainder,
    "fma": lambda a, b, c: a * b + c,
    "maximum": lambda a, b: np.where((a > b) | (a != a) | (a == b) & np.signbit(b), a, b),
    "minimum": lambda a, b: np.where((a < b) | (a != a) | (a == b) & np.signbit(a), a, b),
    "negate": np.negative,
    "abs": np.abs,
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "floor": np.floor,
    "ceil": np.ceil,
    "round_nearest_even": np.rint,
    "round_nearest_afz": _round_half_away,
    "power": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log": np.log,
    "log_plus_one": np.log1p,
    "tanh": np.tanh,
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "atan2": np.arctan2,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": _shift(np.left_shift, unsigned),
    "shift_right_logical": _shift(np.right_shift, unsigned),
    "shift_right_arithmetic": _shift(np.right_shift, signed),
    "popcnt": _population,
    "count_leading_zeros": _leading_zeros,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
}


def convert(x: Array, dtype: DType) -> Any:
    """Floats saturate when they become integers, and NaN becomes 0."""
    if is_float(dtype):
        return x.astype(F64, copy=False)
    if x.dtype != F64 or dtype == BOOL:
        return x.astype(dtype)
    info = np.iinfo(dtype)
    inside = np.where((x > info.min) & (x < info.max), x, 0).astype(dtype)
    return np.where(
        x >= info.max, dtype.type(info.max), np.where(x <= info.min, dtype.type(info.min), inside)
    )
