"""Gingham's own built-ins, for drivers whose versions are missing, wrong or too loose.

They call no other built-in: only arithmetic, comparisons and operations on bits. Each reduces its argument
to a short range, and sums a Taylor series there. Float32 and float64 differ only in their `Format`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gingham.base.dtypes import F32, F64, I32, I64, U32, U64, DType, signed, unsigned
from gingham.kernels.builder import Value

ULPS = 8
"""The most that any of these is off by."""
# The first has so few bits that its product with any exponent is exact.
LN2_HIGH, LN2_LOW = 0.693145751953125, 1.4286068203094173e-06


class Format(NamedTuple):
    dtype: DType
    mantissa: int
    bias: int

    @property
    def sign(self) -> int:
        return 1 << 8 * self.dtype.itemsize - 1

    @property
    def tiny(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def whole(self) -> float:
        """From here on, all values are even numbers."""
        return 2.0 ** (self.mantissa + 1)

    @property
    def reach(self) -> float:
        """Beyond this either way, an exponential is zero or infinite."""
        return (self.bias + self.mantissa + 2) * math.log(2)

    @property
    def newton_steps(self) -> int:
        """From a guess that is good to five bits."""
        return math.ceil(math.log2(self.mantissa / 4))

    def pattern(self, value: float) -> int:
        return int(np.array(value, self.dtype).view(unsigned(self.dtype)))


FORMATS = {F32: Format(F32, 23, 127), F64: Format(F64, 52, 1023)}


def _bits(x: Value) -> Value:
    return x.bitcast(unsigned(x.dtype))


def _size(x: Value) -> Value:
    return (_bits(x) & FORMATS[x.dtype].sign - 1).bitcast(x.dtype)


def _odd(value: Value, x: Value) -> Value:
    """f(x), given the value of an odd function f at |x|."""
    return (_bits(value) ^ (_bits(x) & FORMATS[x.dtype].sign)).bitcast(x.dtype)


def _either(test: Value, first: float, second: float, dtype: DType) -> Value:
    return test.choose(test.k.literal(first, dtype), second)


def _series(x: Value, coefficient: Callable[[int], float], largest: float) -> Value:
    """The sum over the powers of x that matter while it is within `largest` of zero."""
    least = abs(coefficient(0)) * 2.0 ** -(FORMATS[x.dtype].mantissa + 2)
    count = next(n for n in itertools.count() if abs(coefficient(n)) * largest**n < least)
    total = x.k.literal(coefficient(count - 1), x.dtype)
    for n in reversed(range(count - 1)):
        total = x.k.op("multiply_add", total, x, coefficient(n))
    return total


def upper_half(x: Value) -> Value:
    """Half of the significant bits, so that products of such halves are exact."""
    form = FORMATS[x.dtype]
    return (_bits(x) & 2 * form.sign - (2 << form.mantissa // 2)).bitcast(x.dtype)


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
    form, small = FORMATS[x.dtype], x < 1.0
    scaled = x * _either(small, 2.0**64, 2.0**-64, x.dtype)
    guess = (3 * form.pattern(0.9775) // 2 - (_bits(scaled) >> 1)).bitcast(x.dtype)
    for _ in range(form.newton_steps):
        guess += guess * (0.5 - 0.5 * (scaled * guess) * guess)
    return scaled, guess, small


def sqrt(x: Value) -> Value:
    scaled, inverse, small = _inverse_root(x)
    root = scaled * inverse
    square, lost = _exact_product(root, root)
    root += 0.5 * inverse * ((scaled - square) - lost)
    root *= _either(small, 2.0**-32, 2.0**32, x.dtype)
    return (x < 0).choose(math.nan, ((x > 0) & (x < math.inf)).choose(root, x))


def rsqrt(x: Value) -> Value:
    _, inverse, small = _inverse_root(x)
    inverse *= _either(small, 2.0**32, 2.0**-32, x.dtype)
    return (x < 0).choose(math.nan, ((x > 0) & (x < math.inf)).choose(inverse, 1 / x))


def _exp(x: Value, low: Value | None = None) -> Value:
    """e^(x + low), where `low` is a small correction."""
    form = FORMATS[x.dtype]
    limited = (x > form.reach).choose(form.reach, (x > -form.reach).choose(x, -form.reach))
    # In a sum with this, the last place is the units, so it rounds and converts at once.
    shifted = limited * (1 / math.log(2)) + (large := 0.75 * form.whole)
    doublings = (shifted.bitcast(signed(x.dtype)) - form.pattern(large)).astype(I32)
    whole = shifted - large
    # Were both `multiply_add`, Mesa would add the two parts of the logarithm first.
    rest = x.k.op("multiply_add", whole, -LN2_LOW, limited - whole * LN2_HIGH)
    rest = rest if low is None else rest + low
    result = _series(rest, lambda n: 1 / math.factorial(n), 0.35)
    half = doublings >> 1
    for exponent in (half, doublings - half):  # Twice, since 2^n itself may be out of range.
        field = (exponent + form.bias).astype(unsigned(x.dtype))
        result *= (field << form.mantissa).bitcast(x.dtype)
    return x.ne(x).choose(x, result)


def expm1(x: Value) -> Value:
    series = x * _series(x, lambda n: 1 / math.factorial(n + 1), 0.7)
    return (_size(x) < 0.7).choose(series, _exp(x) - 1)


def _log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive, finite x, as a sum that is good to several more bits."""
    form, integer = FORMATS[x.dtype], signed(x.dtype)
    denormal, least = x < form.tiny, form.pattern(math.sqrt(0.5))
    offset = denormal.choose(x * form.whole, x).bitcast(integer) - least
    exponent = (offset >> form.mantissa).astype(I32) - _either(denormal, form.mantissa + 1, 0, I32)
    mantissa = ((offset & (1 << form.mantissa) - 1) + least).bitcast(x.dtype)

    # log(m) is 2 atanh(s), with s = (m - 1) / (m + 1).
    above, doublings = mantissa - 1, exponent.astype(x.dtype)
    below, below_low = _exact_sum(x.k.literal(2.0, x.dtype), above)
    s = above / below
    back, back_low = _exact_product(s, below)
    s_low = (((above - back) - back_low) - s * below_low) / below
    square = s * s
    high, low = _exact_sum(doublings * LN2_HIGH, 2 * s)
    low += 2 * s_low * (1 + square) + doublings * LN2_LOW
    if x.dtype == F32:
        return _exact_sum(high, low + s * square * _series(square, lambda n: 2 / (2 * n + 3), 0.03))
    # A power multiplies the error by up to 700, so the next term is kept in two parts too.
    third, third_low = _two_thirds_of_the_cube(s)
    high, more = _exact_sum(high, third)
    tail = s * square * square * _series(square, lambda n: 2 / (2 * n + 5), 0.03)
    return _exact_sum(high, (low + 2 * s_low * square * square) + (more + third_low + tail))


def _two_thirds_of_the_cube(s: Value) -> tuple[Value, Value]:
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    third = cube * (2 / 3)
    return third, (((cube - third) - 0.5 * third) + (cube_low + square_low * s)) * (2 / 3)


def log(x: Value) -> Value:
    special = x.eq(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(_log(x)[0], special)


def log1p(x: Value) -> Value:
    total = 1 + x
    usual = (total > 0) & (total < FORMATS[x.dtype].whole)
    return total.eq(1).choose(x, log(total) + usual.choose((x - (total - 1)) / total, 0))


def tanh(x: Value) -> Value:
    size = _size(x)
    grown = expm1(2 * size)
    return _odd((size > 20).choose(1, grown / (grown + 2)), x)


def power(x: Value, y: Value) -> Value:
    form, size, exponent = FORMATS[x.dtype], _size(x), _size(y)
    high, low = _log(size)
    usual = (size > 0) & (size < math.inf)
    high = usual.choose(high, size.eq(0).choose(-math.inf, size))
    product, lost = _exact_product(high, y)
    result = _exp(
        product, ((_size(product) < form.reach) & (exponent < 2.0**100)).choose(lost + low * y, 0)
    )
    # The sum is rounded to a whole number, whose last bit is its units.
    shift = _either(exponent < form.whole / 2, form.whole / 2, 0, x.dtype)
    shifted = exponent + shift
    fractional = (shifted - shift).ne(exponent)
    is_odd = (_bits(shifted) & 1).eq(1) & (exponent < form.whole) & ~fractional
    result = size.eq(1).choose(y.ne(y).choose(y, 1), result)
    result = is_odd.choose(_odd(result, x), result)
    result = (fractional & usual & (x < 0)).choose(math.nan, result)
    return (y.eq(0) | x.eq(1)).choose(1, result)


def _fields(x: Value) -> tuple[Value, Value]:
    """The significand as an integer, and the biased exponent."""
    size, mantissa = _bits(_size(x)), FORMATS[x.dtype].mantissa
    exponent = x.k.op("max", size >> mantissa, 1)
    return size - (exponent - 1 << mantissa), exponent


@functools.cache
def _two_over_pi(count: int = 72) -> list[int]:
    """Its binary digits in words, of which two lie before the point. Pi comes from Machin's formula."""
    one = 1 << 32 * count

    def arctangent(inverse: int) -> int:
        odd = range(1, 32 * count, 2)
        return sum((-1 if n & 2 else 1) * (one // (n * inverse**n)) for n in odd)

    digits = 2 * one * one // (16 * arctangent(5) - 4 * arctangent(239))
    return [digits >> 32 * (count + 1 - n) & 0xFFFFFFFF for n in range(count)]


def _digits_from(skipped: Value, most: int, count: int) -> Iterator[Value]:
    """So many words of 2/pi, the highest first, after skipping up to `most` bits."""
    stages = (most >> 5).bit_length()
    words = [skipped.k.literal(x, U32) for x in _two_over_pi()[: count + (1 << stages)]]
    for step in (1 << n for n in reversed(range(stages))):
        moves = (skipped & step << 5).ne(0)
        words = [moves.choose(far, near) for near, far in zip(words, words[step:], strict=False)]
    shift = (skipped & 31).astype(U64)
    for a, b in itertools.pairwise(x.astype(U64) for x in words):
        yield ((a << 32 | b) << shift) >> 32


def _long_product(short: Sequence[Value], long: Sequence[Value]) -> list[Value]:
    """Of numbers in 32-bit words, the lowest first. What exceeds the longer one's words is dropped."""
    total = [long[0].k.literal(0, U64)] * len(long)
    for start, factor in enumerate(short):
        carry = factor.k.literal(0, U64)
        for place in range(start, len(long)):
            column = factor * long[place - start] + total[place] + carry
            total[place], carry = column & 0xFFFFFFFF, column >> 32
    return total


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """n and r with |x| = n * pi/2 + r, by exact multiplication with those bits of 2/pi that count."""
    form, words, (significand, exponent) = FORMATS[x.dtype], x.dtype.itemsize // 4, _fields(x)
    first = form.bias + form.mantissa - 62
    skipped = x.k.op("max", exponent.astype(U32), first) - first
    digits = list(_digits_from(skipped, 2 * form.bias + 1 - first, 3 * words))
    limbs = [significand.astype(U64) >> 32 * n & 0xFFFFFFFF for n in range(words)]
    *lower, low, high = _long_product(limbs, digits[::-1])
    turns = high << 32 | low  # In fixed point, with two bits before it.
    quarter = (turns + (1 << 61)) >> 62
    rest = (turns - (quarter << 62)).bitcast(I64).astype(x.dtype)
    if x.dtype == F64:
        rest += (lower[-1] << 21 | lower[-2] >> 11).astype(F64) * 2.0**-53
    small = _size(x) < math.pi / 4
    return small.choose(0, quarter.astype(U32)), small.choose(_size(x), rest * (math.pi * 2.0**-63))


def _sine_and_cosine(x: Value) -> tuple[Value, Value]:
    """Within an eighth of a turn of zero."""
    square, largest = x * x, (math.pi / 4) ** 2
    odd = x * _series(square, lambda n: (-1) ** n / math.factorial(2 * n + 1), largest)
    return odd, _series(square, lambda n: (-1) ** n / math.factorial(2 * n), largest)


def _wave(x: Value, ahead: int) -> Value:
    quarter, rest = _quarter_turns(x)
    quarter += ahead
    value = (quarter & 1).eq(0).choose(*_sine_and_cosine(rest))
    return (_size(x) < math.inf).choose((quarter & 2).eq(0).choose(value, -value), math.nan)


def tan(x: Value) -> Value:
    quarter, rest = _quarter_turns(x)
    (sine, cosine), even = _sine_and_cosine(rest), (quarter & 1).eq(0)
    value = even.choose(sine, -cosine) / even.choose(cosine, sine)
    return (_size(x) < math.inf).choose(_odd(value, x), math.nan)


def atan2(y: Value, x: Value) -> Value:
    across, up, eighth = _size(x), _size(y), math.tan(math.pi / 8)
    steep = up > across
    slope = steep.choose(across, up) / steep.choose(up, across)
    slope = up.eq(across).choose(_either(up.eq(0), 0, 1, x.dtype), slope)
    far = slope > eighth
    slope = far.choose((slope - 1) / (slope + 1), slope)
    angle = slope * _series(slope * slope, lambda n: (-1) ** n / (2 * n + 1), eighth**2)
    angle = far.choose(angle + math.pi / 4, angle)
    angle = steep.choose(math.pi / 2 - angle, angle)
    return _odd((x.bitcast(signed(x.dtype)) < 0).choose(math.pi - angle, angle), y)


def cbrt(x: Value) -> Value:
    form = FORMATS[x.dtype]
    small = _size(x) < form.tiny
    size = small.choose(_size(x) * 2.0**54, _size(x))
    root = (_bits(size) / 3 + 2 * form.pattern(0.975) // 3).bitcast(x.dtype)
    for _ in range(form.newton_steps):
        root -= (root - size / (root * root)) * (1 / 3)
    root = _odd(small.choose(root * 2.0**-18, root), x)
    return ((size > 0) & (size < math.inf)).choose(root, x)


def remainder(x: Value, y: Value) -> Value:
    """Exact, by long division of the significands, as many bits at a time as a word has spare."""
    k, form, (dividend, high), (divisor, low) = x.k, FORMATS[x.dtype], _fields(x), _fields(y)
    divisor, spare = k.op("max", divisor, 1), form.bias.bit_length() + 1
    rest, left = k.variable(k.op("modulo", dividend, divisor)), k.variable(high - low)
    with k.loop("digit", (2 * form.bias + spare) // spare):
        step = k.op("min", left, spare)
        rest.set(k.op("modulo", rest << step, divisor))
        left.set(left - step)
    result = rest.astype(x.dtype) * 2.0**-form.mantissa * (low << form.mantissa).bitcast(x.dtype)
    defined = (_size(x) < math.inf) & (_size(y) > 0)
    return defined.choose((_bits(_size(x)) < _bits(_size(y))).choose(x, _odd(result, x)), math.nan)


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
