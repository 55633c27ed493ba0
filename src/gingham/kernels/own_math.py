"""Gingham's own float32 built-ins, for drivers whose versions are wrong or do not compile.

They call no other built-in: only arithmetic, comparisons and operations on bits.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from gingham.base.dtypes import F32, I32, I64, U32, U64
from gingham.kernels.builder import Value
from gingham.kernels.formats import SIGN, magnitude_bits, with_sign_of

ULPS = 8
"""The most that any of these is off by."""
LN2_HIGH = 0.693145751953125  # So few bits that its product with any exponent is exact.
LN2_LOW = math.log(2) - LN2_HIGH
TINY = 2.0**-126
TWO_OVER_PI = (
    0,
    0xA2F9836E,
    0x4E441529,
    0xFC2757D1,
    0xF534DDC0,
    0xDB629599,
    0x3C439041,
    0xFE5163AB,
)
"""Its binary digits, from the 32 before the point."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _size(x: Value) -> Value:
    return magnitude_bits(x).bitcast(F32)


def upper_half(x: Value) -> Value:
    """Twelve significant bits, so that products of such halves are exact."""
    return (x.bitcast(U32) & 0xFFFFF000).bitcast(F32)


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product, and what the rounding lost."""
    a_high, b_high, product = upper_half(a), upper_half(b), a * b
    a_low, b_low = a - a_high, b - b_high
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def _exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    total = large + small
    return total, (large - total) + small


def _inverse_root(x: Value) -> tuple[Value, Value, Value]:
    """A multiple of x away from the ends of the range, 1/sqrt of it, and which way it was scaled."""
    small = x < 1.0
    scaled = x * small.choose(x.k.literal(2.0**32, F32), 2.0**-32)
    guess = (0x5F3759DF - (scaled.bitcast(U32) >> 1)).bitcast(F32)
    for _ in range(3):
        guess += guess * (0.5 - 0.5 * (scaled * guess) * guess)
    return scaled, guess, small


def sqrt(x: Value) -> Value:
    scaled, inverse, small = _inverse_root(x)
    root = scaled * inverse
    square, lost = _exact_product(root, root)
    root += 0.5 * inverse * ((scaled - square) - lost)
    root *= small.choose(x.k.literal(2.0**-16, F32), 2.0**16)
    return (x < 0).choose(math.nan, ((x > 0) & (x < math.inf)).choose(root, x))


def rsqrt(x: Value) -> Value:
    _, inverse, small = _inverse_root(x)
    inverse *= small.choose(x.k.literal(2.0**16, F32), 2.0**-16)
    return (x < 0).choose(math.nan, ((x > 0) & (x < math.inf)).choose(inverse, 1 / x))


def _exp(x: Value, low: Value | float = 0.0) -> Value:
    """e^(x + low), where `low` is a small correction."""
    limited = (x > 90).choose(90, (x > -105).choose(x, -105))
    doublings = (limited * (1 / math.log(2)) + 200.5).astype(I32) - 200
    whole = doublings.astype(F32)
    rest = (limited - whole * LN2_HIGH) - whole * LN2_LOW + low
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    half = doublings >> 1
    for exponent in (half, doublings - half):  # Twice, since 2^n itself may be out of range.
        result *= ((exponent + 127) << 23).bitcast(F32)
    return x.ne(x).choose(x, result)


def expm1(x: Value) -> Value:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 11)])
    return (_size(x) < 0.7).choose(series, _exp(x) - 1)


def _log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive, finite x, as a sum that is good to some 32 bits."""
    denormal = x < TINY
    offset = denormal.choose(x * 2.0**24, x).bitcast(I32) - 0x3F3504F3  # The root of one half.
    exponent = ((offset >> 23) - denormal.choose(x.k.literal(24, I32), 0)).astype(F32)
    mantissa = ((offset & 0x7FFFFF) + 0x3F3504F3).bitcast(F32)

    # log(m) is 2 atanh(s), with s = (m - 1) / (m + 1).
    above = mantissa - 1
    below, below_low = _exact_sum(x.k.literal(2.0, F32), above)
    s = above / below
    back, back_low = _exact_product(s, below)
    s_low = (((above - back) - back_low) - s * below_low) / below
    square = s * s
    tail = s * square * _polynomial(square, [2 / n for n in range(3, 15, 2)]) + 2 * s_low * (
        1 + square
    )
    high, low = _exact_sum(exponent * LN2_HIGH, 2 * s)
    return _exact_sum(high, low + (tail + exponent * LN2_LOW))


def log(x: Value) -> Value:
    special = x.eq(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(_log(x)[0], special)


def log1p(x: Value) -> Value:
    total = 1 + x
    usual = (total > 0) & (total < 2.0**24)
    return total.eq(1).choose(x, log(total) + usual.choose((x - (total - 1)) / total, 0))


def tanh(x: Value) -> Value:
    size = _size(x)
    grown = expm1(2 * size)
    return with_sign_of((size > 10).choose(1, grown / (grown + 2)), x)


def power(x: Value, y: Value) -> Value:
    size, exponent = _size(x), _size(y)
    high, low = _log(size)
    usual = (size > 0) & (size < math.inf)
    high = usual.choose(high, size.eq(0).choose(-math.inf, size))
    product, lost = _exact_product(high, y)
    result = _exp(
        product, ((_size(product) < 110) & (exponent < 2.0**100)).choose(lost + low * y, 0)
    )
    whole = (exponent < 2.0**24).choose(exponent, 0).astype(I32)
    fractional = (exponent < 2.0**24) & whole.astype(F32).ne(exponent)
    result = size.eq(1).choose(y.ne(y).choose(y, 1), result)
    result = ((whole & 1).eq(1) & ~fractional).choose(with_sign_of(result, x), result)
    result = (fractional & usual & (x < 0)).choose(math.nan, result)
    return (y.eq(0) | x.eq(1)).choose(1, result)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """n and r with |x| = n * pi/2 + r, by exact multiplication with the right 96 bits of 2/pi."""
    pattern = magnitude_bits(x)
    mantissa = ((pattern & 0x7FFFFF) | 0x800000).astype(U64)
    skipped = x.k.op("max", pattern >> 23, 120) - 120
    word, shift = skipped >> 5, (skipped & 31).astype(U64)

    def digits(number: int) -> Value:
        value = x.k.literal(TWO_OVER_PI[number], U32)
        for later in range(1, 5):
            value = word.eq(later).choose(TWO_OVER_PI[number + later], value)
        return value.astype(U64)

    words = [digits(number) for number in range(4)]
    first, second, third = (((a << 32 | b) << shift) >> 32 for a, b in itertools.pairwise(words))
    turns = (mantissa * first << 32) + mantissa * second + (mantissa * third >> 32)
    quarter = (turns + (1 << 61)) >> 62
    rest = (turns - (quarter << 62)).bitcast(I64).astype(F32) * (math.pi * 2.0**-63)
    small = _size(x) < math.pi / 4
    return small.choose(0, quarter.astype(U32)), small.choose(_size(x), rest)


def _sine_and_cosine(x: Value) -> tuple[Value, Value]:
    """Within an eighth of a turn of zero."""
    square = x * x
    odd = x * _polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)])
    return odd, _polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in range(6)])


def _wave(x: Value, ahead: int) -> Value:
    quarter, rest = _quarter_turns(x)
    quarter += ahead
    value = (quarter & 1).eq(0).choose(*_sine_and_cosine(rest))
    return (_size(x) < math.inf).choose((quarter & 2).eq(0).choose(value, -value), math.nan)


def _odd(value: Value, x: Value) -> Value:
    """f(x), given the value of an odd function f at |x|."""
    return (value.bitcast(U32) ^ (x.bitcast(U32) & SIGN)).bitcast(F32)


def tan(x: Value) -> Value:
    quarter, rest = _quarter_turns(x)
    (sine, cosine), even = _sine_and_cosine(rest), (quarter & 1).eq(0)
    value = even.choose(sine, -cosine) / even.choose(cosine, sine)
    return (_size(x) < math.inf).choose(_odd(value, x), math.nan)


def atan2(y: Value, x: Value) -> Value:
    across, up = _size(x), _size(y)
    steep = up > across
    slope = steep.choose(across, up) / steep.choose(up, across)
    slope = up.eq(across).choose(up.eq(0).choose(x.k.literal(0, F32), 1), slope)
    far = slope > math.tan(math.pi / 8)
    slope = far.choose((slope - 1) / (slope + 1), slope)
    angle = slope * _polynomial(slope * slope, [(-1) ** n / (2 * n + 1) for n in range(9)])
    angle = far.choose(angle + math.pi / 4, angle)
    angle = steep.choose(math.pi / 2 - angle, angle)
    return with_sign_of((x.bitcast(I32) < 0).choose(math.pi - angle, angle), y)


def cbrt(x: Value) -> Value:
    small = _size(x) < TINY
    size = small.choose(_size(x) * 2.0**24, _size(x))
    root = (size.bitcast(U32) / 3 + 0x2A5137A0).bitcast(F32)
    for _ in range(3):
        root -= (root - size / (root * root)) * (1 / 3)
    root = with_sign_of(small.choose(root * 2.0**-8, root), x)
    return ((size > 0) & (size < math.inf)).choose(root, x)


def remainder(x: Value, y: Value) -> Value:
    """Exact, by long division of the mantissas, eight bits at a time."""
    k = x.k

    def parts(number: Value) -> tuple[Value, Value]:
        exponent = k.op("max", magnitude_bits(number) >> 23, 1)
        return magnitude_bits(number) - (exponent - 1 << 23), exponent

    (dividend, high), (divisor, low) = parts(x), parts(y)
    divisor = k.op("max", divisor, 1)
    rest, left = k.variable(k.op("modulo", dividend, divisor)), k.variable(high - low)
    with k.loop("digit", 32):
        step = k.op("min", left, 8)
        rest.set(k.op("modulo", rest << step, divisor))
        left.set(left - step)
    result = with_sign_of(rest.astype(F32) * 2.0**-23 * (low << 23).bitcast(F32), x)
    defined = (_size(x) < math.inf) & (_size(y) > 0)
    return defined.choose((magnitude_bits(x) < magnitude_bits(y)).choose(x, result), math.nan)


def fma(a: Value, b: Value, c: Value) -> Value:
    product, lost = _exact_product(a, b)
    larger = _size(product) > _size(c)
    total, more = _exact_sum(larger.choose(product, c), larger.choose(c, product))
    correction = lost + more
    return ((_size(correction) < math.inf) & correction.ne(0)).choose(total + correction, total)


OWN: dict[str, Callable[..., Value]] = {
    "sqrt": sqrt,
    "rsqrt": rsqrt,
    "exponential": _exp,
    "exponential_minus_one": expm1,
    "log": log,
    "log_plus_one": log1p,
    "tanh": tanh,
    "power": power,
    "sine": lambda x: _odd(_wave(x, 0), x),
    "cosine": lambda x: _wave(x, 1),
    "tan": tan,
    "atan2": atan2,
    "cbrt": cbrt,
    "remainder": remainder,
    "fma": fma,
}
