"""Values with error bounds: everything that a healthy device might compute.

Each float is rounded to its node's own type, so it overflows where the device does. Its bound
covers the device's permitted ulps, flushed denormals, and whatever its operands' bounds become.
A bound of infinity accepts anything, NaN included. A truth value that could go either way has a
bound of 1, and such an integer one of infinity.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gingham.base.dtypes import (
    BOOL,
    F16,
    F32,
    F64,
    U64,
    Array,
    DType,
    float_info,
    is_float,
    is_narrow_float,
    is_small,
    unsigned,
    widened,
)
from gingham.graph.tensor import COMPARISONS
from gingham.reference.functions import FUNCTIONS, convert

EXACT = frozenset(
    "negate abs sign maximum minimum floor ceil round_nearest_even round_nearest_afz".split()
)
SEES_THE_SIGN_OF_ZERO = {"divide": [1], "rsqrt": [0], "power": [0], "atan2": [0, 1], "bitcast": [0]}
"""By operation, the operands for which it matters."""
EXPONENT = np.uint64(0x7FF << 52)
ROUGH_EXPONENTIAL = 4
"""Ulps for each unit of its operand. A shader's `exp2` takes 2.9 of them, and the change of base one."""
NUMPY_ULPS = 4
"""In float64 the reference has no precision to spare, and its own functions are this far off."""


class Estimate(NamedTuple):
    value: Array
    error: Array | None = None
    """None where the value is certain throughout."""

    @property
    def bound(self) -> Any:
        return 0.0 if self.error is None else self.error

    def map(self, rearrange: Callable[[Array], Array]) -> "Estimate":
        if self.error is None:
            return Estimate(rearrange(self.value))
        value, error = np.broadcast_arrays(self.value, self.error)
        return Estimate(rearrange(value), rearrange(error))

    def at(self, place: Any) -> "Estimate":
        return self.map(lambda x: x[place])

    def admits(self, actual: Array) -> Array:
        if is_float(actual.dtype):
            actual = actual.astype(F64)
            near = np.abs(actual - self.value) <= self.bound
            if near.all():
                return np.asarray(near)
            same = near | (actual == self.value) | ((actual != actual) & (self.value != self.value))
            return np.asarray(same | (self.bound == np.inf))
        return np.asarray((actual == self.value) | (self.bound > 0))


def given(values: Array) -> Estimate:
    """Stored values. A device may read the denormal ones as zero."""
    if not is_float(values.dtype):
        return Estimate(values)
    wide, tiny = values.astype(F64), float_info(widened(values.dtype)).tiny
    if values.itemsize == 1 or values.dtype == F16:
        denormal = (np.abs(wide) < tiny) & (wide != 0)
    else:  # By their bits, since some libraries set the host's own arithmetic to flush them.
        doubled = values.view(unsigned(values.dtype)) << 1
        denormal = (doubled != 0) & (doubled < 2 << int(float_info(values.dtype).nmant))
    if not denormal.any():
        return Estimate(wide)
    return Estimate(wide, np.where(denormal, np.where(wide == 0, tiny, np.abs(wide)), 0))


def choose(condition: Array, a: Estimate, b: Estimate) -> Estimate:
    certain = a.error is None and b.error is None
    error = None if certain else np.where(condition, a.bound, b.bound)
    return Estimate(np.where(condition, a.value, b.value), error)


def roughened(exponent: Estimate) -> Estimate:
    """For an exponential that may be computed as a power of two, whose error grows with the exponent."""
    size = np.where(np.isfinite(exponent.value), np.abs(exponent.value), 0)
    return Estimate(
        exponent.value, exponent.bound + size * (ROUGH_EXPONENTIAL * float(float_info(F32).eps))
    )


def beside(a: Estimate, b: Estimate) -> Estimate:
    """Joined along the last axis."""
    value = np.concatenate([a.value, b.value], -1)
    if a.error is None and b.error is None:
        return Estimate(value)
    return Estimate(
        value, np.concatenate([np.broadcast_to(x.bound, x.value.shape) for x in (a, b)], -1)
    )


def rounded(exact: Array, inherited: Any, dtype: DType, ulps: float = 0) -> Estimate:
    """The result of an operation whose own error is `ulps` in the type that devices compute in."""
    info = float_info(dtype)
    value = exact if dtype == F64 else exact.astype(dtype).astype(F64)
    size = np.abs(exact)
    relative = float(info.eps) + ulps * float(float_info(widened(dtype)).eps)
    error = size * relative + inherited * (1 + 4 * relative)
    error = error + (error > 0) * float(info.tiny)
    if not np.max(size + error, initial=0) < float(info.max):
        surely_over = size - error > float(info.max)
        maybe_over = ~(size + error < float(info.max))
        unsure = np.where(np.isfinite(exact), maybe_over & ~surely_over, ~np.isfinite(inherited))
        error = np.where(unsure, np.inf, np.where(np.isfinite(value), error, 0.0))
    return Estimate(value, error)


def apply(
    name: str, operands: Sequence[Estimate], source: DType, dtype: DType, ulps: Mapping[str, float]
) -> Estimate:
    """One elementwise operation. `source` is the type of its last operand."""
    if name == "select":
        return _select(*operands)
    if name == "convert":
        return _convert(operands[0], source, dtype)
    if name in SEES_THE_SIGN_OF_ZERO and is_float(source):
        places = SEES_THE_SIGN_OF_ZERO[name]
        operands = [_either_zero(x, source) if n in places else x for n, x in enumerate(operands)]
    if name == "bitcast":
        return _bitcast(operands[0], source, dtype)
    value = np.asarray(FUNCTIONS[name](*(x.value for x in operands)))
    certain = all(x.error is None for x in operands)
    if not is_float(dtype):
        return Estimate(value, None if certain else _doubt(name, operands, dtype))
    if name in ("maximum", "minimum"):
        operands = [_may_tie_with_zero(x, dtype) for x in operands]
    inherited = 0.0 if certain else _INHERITED[name](name, value, *operands)
    if name in EXACT:
        return Estimate(value, None if certain else _unknown_as_infinite(inherited))
    if name == "fma":
        inherited = inherited + _of_unfused(operands[0], operands[1], dtype)
    own = ulps.get(name, 0)
    if dtype == F64:
        inherited = inherited + _of_float64_range(value, operands)
        own += NUMPY_ULPS * (own > 0)
    return (_rounded_twice if is_narrow_float(dtype) else rounded)(value, inherited, dtype, own)


def _rounded_twice(exact: Array, inherited: Any, dtype: DType, ulps: float) -> Estimate:
    """A half is computed in float32, and then rounded to the nearest. Only near a tie is it in doubt."""
    info, single, size = float_info(dtype), float_info(F32), np.abs(exact)
    relative, tiny = (1 + ulps) * float(single.eps), float(single.tiny)
    error = size * relative + inherited * (1 + 4 * relative)
    if not ulps:  # Sums and products of halves are often ties, and then float32 holds them.
        error *= (inherited != 0) | (exact.astype(F32) != exact) | (size < tiny)
    error += (error > 0) * tiny
    if not np.all(is_usual := (most := size + error) < float(info.max)):
        loose = rounded(exact, inherited, dtype, ulps)
        exact, inherited = (np.where(is_usual, x, 0) for x in (exact, inherited))
        return choose(is_usual, _rounded_twice(exact, inherited, dtype, ulps), loose)
    # NumPy's own cast takes many times as long over float16's denormals.
    large = _step(size, dtype) * (3 << 51)
    value = np.copysign((exact + large) - large, exact)
    reach = np.abs(exact - value) + error
    in_doubt = (error > 0) & ((2 * reach >= _step(size - error, dtype)) | (error >= size))
    return Estimate(value, (reach + _step(most, dtype) / 2) * in_doubt)


def _step(size: Array, dtype: DType) -> Any:
    """From one value of this type to the next, about there."""
    info = float_info(dtype)
    power = np.asarray(np.maximum(size, float(info.tiny))).view(U64) & EXPONENT
    return power.view(F64) * float(info.eps)


def _of_float64_range(value: Array, operands: Sequence[Estimate]) -> Any:
    """The reference underflows and overflows with the device, which hides how near a miss it was."""
    error = (np.abs(value) < float_info(F64).tiny) * float_info(F64).tiny
    if np.isfinite(value).all():
        return error
    finite = math.prod(np.isfinite(x.value) for x in operands)
    return np.where(
        ~np.isfinite(value) * finite * (sum(x.bound for x in operands) > 0), np.inf, error
    )


def _may_tie_with_zero(x: Estimate, dtype: DType) -> Estimate:
    """A device that compares a denormal as zero may pick it in a zero's place, and keep its bits."""
    if x.error is None:
        return x
    return Estimate(x.value, x.error + (x.error > 0) * 2 * float(float_info(widened(dtype)).tiny))


def _either_zero(x: Estimate, dtype: DType) -> Estimate:
    """A zero that was computed, such as 0 times a small difference, may have either sign."""
    if x.error is None:
        return x
    return Estimate(x.value, x.error + (x.value == 0) * float(float_info(widened(dtype)).tiny))


def _unknown_as_infinite(error: Any) -> Array:
    return np.asarray(np.fmin(error, np.inf))


def _doubt(name: str, operands: Sequence[Estimate], dtype: DType) -> Array | None:
    slack = sum(x.bound for x in operands)
    doubtful = np.asarray(slack > 0)
    if name in COMPARISONS and operands[0].value.dtype == F64:
        distance = np.abs(operands[0].value - operands[1].value)
        # x != x asks only whether x is NaN.
        near = False if operands[0] is operands[1] else distance <= slack
        doubtful = doubtful & (near | (slack == np.inf))
    return _doubt_where(doubtful, dtype)


def _doubt_where(doubtful: Array, dtype: DType) -> Array | None:
    return np.where(doubtful, 1.0 if dtype == BOOL else np.inf, 0.0) if doubtful.any() else None


def _select(condition: Estimate, a: Estimate, b: Estimate) -> Estimate:
    chosen = choose(condition.value, a, b)
    if condition.error is None:
        return chosen
    differ = a.value != b.value
    gap = np.where(differ, np.abs(a.value - b.value) if a.value.dtype == F64 else np.inf, 0.0)
    either = _unknown_as_infinite(gap + np.maximum(a.bound, b.bound))
    return Estimate(chosen.value, np.where(condition.error > 0, either, chosen.bound))


def _convert(x: Estimate, source: DType, dtype: DType) -> Estimate:
    # From another type, a device may round twice on the way to a half.
    if is_narrow_float(dtype) and (is_small(dtype) or source == F32):
        return _quantised(x, dtype)
    value = convert(x.value, dtype)
    if is_float(dtype):
        lossless = source == BOOL or source.itemsize < dtype.itemsize
        if lossless or (not is_float(source) and np.abs(value).max(initial=0) <= 256):
            return Estimate(value, x.error)
        return rounded(value, x.bound, dtype)
    if x.error is None:
        return Estimate(value)
    doubtful = x.error > 0
    if is_float(source):
        low, high = x.value - x.error, x.value + x.error
        steps = (low <= 0) & (high >= 0) if dtype == BOOL else np.trunc(low) != np.trunc(high)
        doubtful = doubtful & (steps | (x.error == np.inf))
    return Estimate(value, _doubt_where(doubtful, dtype))


def _quantised(x: Estimate, dtype: DType) -> Estimate:
    """An ulp of a narrow float is too wide a bound, so both ends of the range are rounded instead."""
    result = given(np.asarray(x.value).astype(dtype))
    if x.error is None:
        return result
    ends = (np.asarray(x.value + way * x.error).astype(dtype).astype(F64) for way in (-1, 1))
    gap = np.maximum(*(_gap(end, result.value) for end in ends))
    # Both ends may be out of range, on either side of zero.
    unsure = ~np.isfinite(result.value) & (x.error > 0) & (np.abs(x.value) <= x.error)
    error = gap + result.bound + (gap > 0) * float(float_info(F32).tiny) + 0 * x.error
    return Estimate(result.value, np.where(unsure, np.inf, _unknown_as_infinite(error)))


def _gap(a: Array, b: Array) -> Any:
    return np.where((a == b) | ((a != a) & (b != b)), 0.0, np.abs(a - b))


def _bitcast(x: Estimate, source: DType, dtype: DType) -> Estimate:
    result = given(np.asarray(x.value.astype(source, copy=False)).view(dtype))
    doubtful = np.asarray((x.bound > 0) | (x.value != x.value))  # A NaN's bits are anyone's guess.
    return (
        Estimate(result.value, np.where(doubtful, np.inf, result.bound))
        if doubtful.any()
        else result
    )


def _scaled(error: Array | None, size: Any) -> Any:
    """Infinite sizes give infinite results, which finite errors do not move."""
    if error is None:
        return 0.0
    product = error * size
    if np.isfinite(product).all():
        return product
    return np.where(error == np.inf, np.inf, np.where(np.isfinite(size), product, 0.0))


def _of_sum(_name: str, _value: Array, *operands: Estimate) -> Any:
    return sum(x.error for x in operands if x.error is not None)


def _of_product(_name: str, value: Array, a: Estimate, b: Estimate) -> Any:
    error = _scaled(a.error, np.abs(b.value) + b.bound) + _scaled(b.error, np.abs(a.value))
    if np.isfinite(value).all():
        return error
    return np.where((_spans_zero(a) | _spans_zero(b)) & ~np.isfinite(value), np.inf, error)


def _of_fma(name: str, value: Array, a: Estimate, b: Estimate, c: Estimate) -> Any:
    return _of_product(name, value, a, b) + c.bound


def _of_quotient(_name: str, value: Array, a: Estimate, b: Estimate) -> Any:
    least = np.abs(b.value) - b.bound
    error = (a.bound + _scaled(b.error, np.abs(value))) / least
    error = np.where(np.isfinite(b.value), error, 0 * (a.bound + b.bound))
    return np.where(least <= 0, np.where(a.bound + b.bound > 0, np.inf, 0.0), error)


def _of_unfused(a: Estimate, b: Estimate, dtype: DType) -> Any:
    """Neither the reference's fma nor gingham's own has room for the whole product."""
    info, size = float_info(widened(dtype)), np.abs(a.value * b.value)
    near_overflow = (size > float(info.max) / 2) & np.isfinite(a.value) & np.isfinite(b.value)
    lost = np.where(np.isfinite(size), size * max(float(info.eps) ** 2, float_info(F64).eps), 0)
    return np.where(near_overflow, np.inf, lost + 4 * float(info.tiny))


def _of_extreme(name: str, value: Array, a: Estimate, b: Estimate) -> Any:
    """A loser that cannot catch up leaves no error: relu of a negative number is exactly 0."""
    sign = 1 if name == "maximum" else -1
    slack = 1 + 4 * float_info(F64).eps  # For the rounding in the next line.
    reach = [np.fmax(x.bound * slack - sign * (value - x.value), 0) for x in (a, b)]
    return np.maximum(*reach) + 0 * (a.bound + b.bound)


def _at_corners(name: str, value: Array, *operands: Estimate) -> Any:
    """For a function that is monotonic in each operand, within their ranges."""
    ranges = [
        [x.value] if x.error is None else [x.value - x.error, x.value + x.error] for x in operands
    ]
    gaps = (_gap(FUNCTIONS[name](*corner), value) for corner in itertools.product(*ranges))
    return functools.reduce(np.maximum, gaps) + 0 * sum(x.bound for x in operands)


def _with_jumps(may_jump: Callable[..., Any]) -> Callable[..., Any]:
    """For one that is so except at a pole, a cut or a turning point, where anything goes."""

    def inherited(name: str, value: Array, *operands: Estimate) -> Any:
        return np.where(may_jump(*operands), np.inf, _at_corners(name, value, *operands))

    return inherited


def _spans_zero(x: Estimate) -> Any:
    return (np.abs(x.value) <= x.bound) & (x.bound > 0)


def _tan_jumps(x: Estimate) -> Any:
    return (np.abs(np.cos(x.value)) <= x.bound) & (x.bound > 0)


def _remainder_jumps(a: Estimate, b: Estimate) -> Any:
    rest = np.abs(np.fmod(a.value, b.value))
    shift = a.bound + np.where(b.bound > 0, b.bound * (np.abs(a.value / b.value) + 1), 0)
    return _spans_zero(b) | ((shift > 0) & (np.minimum(rest, np.abs(b.value) - rest) <= shift))


def _power_jumps(base: Estimate, exponent: Estimate) -> Any:
    """A negative base has a power only for whole exponents, and that of 0 or 1 is special."""
    unsure = np.asarray(exponent.bound > 0)
    near_one = (np.abs(np.abs(base.value) - 1) <= base.bound) & (base.bound > 0)
    return (
        (_spans_zero(base) & (unsure | (exponent.value < 0)))
        | (unsure & (base.value < 0))
        | (near_one & ~np.isfinite(exponent.value))
    )


def _of_power(name: str, value: Array, base: Estimate, exponent: Estimate) -> Any:
    """An even power turns at zero."""
    error = _with_jumps(_power_jumps)(name, value, base, exponent)
    return error + np.where(_spans_zero(base), np.abs(value), 0)


_INHERITED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(FUNCTIONS, _at_corners),
    **dict.fromkeys(("add", "subtract", "negate", "abs", "sine", "cosine"), _of_sum),
    "tan": _with_jumps(_tan_jumps),
    "remainder": _with_jumps(_remainder_jumps),
    "atan2": _with_jumps(lambda y, x: _spans_zero(y) & (x.value <= x.bound)),
    "power": _of_power,
    "multiply": _of_product,
    "fma": _of_fma,
    "divide": _of_quotient,
    "maximum": _of_extreme,
    "minimum": _of_extreme,
}
