"""Special functions that no device has built in, in float32 and float64.

The error functions are polynomials, which are fitted to SciPy's values at their first use. The gamma
functions use Stirling's series, after a shift that makes it converge, and a reflection for negative numbers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gingham.base.dtypes import F64, Array, DType, float_info, signed
from gingham.graph.tensor import Operand, Tensor, apply, where

SHIFT = 8
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def exp(x: Tensor) -> Tensor:
    return apply("exponential", x)


def log(x: Tensor) -> Tensor:
    return apply("log", x)


def log1p(x: Tensor) -> Tensor:
    return apply("log_plus_one", x)


def sqrt(x: Tensor) -> Tensor:
    return apply("sqrt", x)


def is_negative(x: Tensor) -> Tensor:
    """Also for -0."""
    return x.bitcast(signed(x.dtype)) < 0


def copysign(size: Tensor, sign: Tensor) -> Tensor:
    return where(is_negative(sign), -abs(size), abs(size))


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The lowest power's comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@functools.cache
def _fitted(function: Callable[..., Any], degree: int) -> list[float]:
    """On [-1, 1]."""
    chebyshev = np.polynomial.chebyshev
    return list(map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(function, degree))))


def _scaled_tail(u: Array) -> Array:
    """exp(x²) erfc(x) / t, where t = 2 / (2 + x) and u = 2t - 1."""
    from scipy.special import erfcx

    t = (u + 1) / 2
    return np.asarray(erfcx(2 / t - 2) / t)


def _erf_over_x(u: Array) -> Array:
    """Where u = 2x² - 1."""
    x = np.sqrt((u + 1) / 2)
    return np.asarray(np.vectorize(math.erf)(x) / x)


def _erfcx(x: Tensor, precision: DType | None = None) -> Tensor:
    """exp(x²) erfc(x), for x >= 0."""
    t = 1 / (x * 0.5 + 1)
    degree = {8: 26, 4: 10}.get((precision or x.dtype).itemsize, 5)
    return t * polynomial(t * 2 - 1, _fitted(_scaled_tail, degree))


def erfc(x: Tensor, precision: DType | None = None) -> Tensor:
    """It may be told that the result will be rounded to a narrower type."""
    tail = exp(-(x * x)) * _erfcx(abs(x), precision)
    return where(x < 0, 2 - tail, tail)


def erfcx(x: Tensor) -> Tensor:
    tail = _erfcx(abs(x))
    return where(x < 0, exp(x * x) * 2 - tail, tail)


def erf(x: Tensor) -> Tensor:
    near = x * polynomial(x * x * 2 - 1, _fitted(_erf_over_x, 13 if x.dtype == F64 else 6))
    return where(abs(x) < 1, near, copysign(1 - erfc(abs(x)), x))


def erfinv(y: Tensor) -> Tensor:
    """Winitzki's approximation, and then Halley's method."""
    size = abs(y)
    logarithm = log1p(-size) + log1p(size)
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    rough = sqrt(abs(sqrt(middle * middle - logarithm / 0.147) - middle))
    x = where(size < 0.1, size * (math.sqrt(math.pi) / 2), rough)
    for _ in range(3 if y.dtype == F64 else 2):
        error = where(size < 0.5, erf(x) - size, (1 - size) - erfc(x))
        step = error * exp(x * x) * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    return copysign(where(size.eq(1), math.inf, x), y)


def _series(z: Tensor, factor: Callable[[int], float]) -> Tensor:
    """The sum over k from 1 of B(2k) factor(2k) / z^(2k - 2)."""
    terms = BERNOULLI if z.dtype == F64 else BERNOULLI[:3]
    return polynomial(1 / (z * z), [b * factor(2 * k) for k, b in enumerate(terms, 1)])


def _reflected(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether x is reflected, the positive argument, and pi times x's distance from an integer."""
    turn = (x - apply("round_nearest_even", x)) * math.pi
    return x < 0, where(x < 0, 1 - x, x), turn


def lgamma(x: Tensor) -> Tensor:
    is_reflected, y, turn = _reflected(x)
    z = where(is_small := y < SHIFT, y + SHIFT, y)
    product = functools.reduce(Tensor.__mul__, (y + n for n in range(1, SHIFT)), y)
    stirling = (z - 0.5) * (log(z) - 1) + _series(z, lambda n: 1 / (n * (n - 1))) / z
    value = stirling + (math.log(2 * math.pi) - 1) / 2 - where(is_small, log(product), 0)
    value = where(y.eq(1) | y.eq(2), 0, value)
    mirrored = math.log(math.pi) - log(abs(apply("sine", turn))) - value
    return where(abs(x).eq(math.inf), math.inf, where(is_reflected, mirrored, value))


def digamma(x: Tensor) -> Tensor:
    is_reflected, y, turn = _reflected(x)
    z, steps = y + SHIFT, functools.reduce(Tensor.__add__, (1 / (y + n) for n in range(1, SHIFT)))
    value = log(z) - 0.5 / z - _series(z, lambda n: 1 / n) / (z * z) - steps - 1 / y
    mirrored = where(turn.eq(0), math.nan, value - math.pi / apply("tan", turn))
    return where(is_reflected, mirrored, value)


def polygamma(order: int, x: Tensor) -> Tensor:
    """The derivatives of digamma."""
    if not order:
        return digamma(x)
    is_reflected, y, turn = _reflected(x)
    inverse, scale = 1 / (z := y + (SHIFT + order)), math.factorial(order)
    series = _series(z, lambda n: math.comb(n + order - 1, order) / n)
    tail = _raised(inverse, order) * (1 / order + inverse * (0.5 + inverse * series))
    terms = (_raised(1 / (y + n), order + 1) for n in range(SHIFT + order))
    value = functools.reduce(Tensor.__add__, terms, tail) * scale
    # Each derivative of the cotangent is a polynomial in it.
    derivative = np.polynomial.Polynomial([0, math.pi])
    for _ in range(order):
        derivative = derivative.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    mirrored = -value - polynomial(1 / apply("tan", turn), list(map(float, derivative.coef)))
    return where(is_reflected, mirrored, value if order % 2 else -value)


def _raised(x: Tensor, power: int) -> Tensor:
    return functools.reduce(Tensor.__mul__, [x] * power)


def asin(x: Tensor) -> Tensor:
    return apply("atan2", x, sqrt((1 - x) * (1 + x)))


def acos(x: Tensor) -> Tensor:
    return apply("atan2", sqrt((1 - x) * (1 + x)), x)


def _half_exp(size: Tensor) -> Tensor:
    """It overflows no sooner than its value does."""
    root = exp(size / 2)
    return root / 2 * root


def sinh(x: Tensor) -> Tensor:
    grown = apply("exponential_minus_one", abs(x))
    return copysign(where(abs(x) < 20, (grown + grown / (grown + 1)) / 2, _half_exp(abs(x))), x)


def cosh(x: Tensor) -> Tensor:
    return (half := _half_exp(abs(x))) + 0.25 / half


def _or_logarithm(x: Tensor, value: Tensor) -> Tensor:
    """Where a square would overflow, the inverse hyperbolic functions are log(2x)."""
    return where(x > math.sqrt(float_info(x.dtype).max) / 4, log(x) + math.log(2), value)


def asinh(x: Tensor) -> Tensor:
    size = abs(x)
    return copysign(_or_logarithm(size, log1p(size + x * x / (1 + sqrt(1 + x * x)))), x)


def acosh(x: Tensor) -> Tensor:
    return _or_logarithm(x, log1p((x - 1) + sqrt(x - 1) * sqrt(x + 1)))


def atanh(x: Tensor) -> Tensor:
    return (log1p(x) - log1p(-x)) / 2


def logaddexp(a: Tensor, b: Operand) -> Tensor:
    """Equal infinities have no difference."""
    gap = where(a.eq(b), 0, abs(a - b))
    return apply("maximum", a, b) + log1p(exp(-gap))
