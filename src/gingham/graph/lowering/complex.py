"""Complex numbers, as pairs of real tensors. No node, kernel or check ever sees a complex type."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from gingham.base.dtypes import DType, signed
from gingham.graph.tensor import Shape, Tensor, apply, full, stack, where


@dataclass(frozen=True, eq=False)
class Complex:
    real: Tensor
    imag: Tensor

    @classmethod
    def of(cls, x: Number) -> Complex:
        return x if isinstance(x, Complex) else cls(x, full(x.shape, 0, x.dtype))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def dtype(self) -> DType:
        return np.result_type(self.real.dtype, np.complex64)

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times_i(self) -> Complex:
        return Complex(-self.imag, self.real)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Complex | float) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return bilinear(Tensor.__mul__, self, other)

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's method, which squares nothing and so overflows no sooner than it must."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        wide = abs(c) >= abs(d)
        large, small = where(wide, c, d), where(wide, d, c)
        ratio = where(small.eq(0), 0, small / large)
        scale = large + small * ratio
        real = where(wide, a + b * ratio, a * ratio + b)
        return Complex(real / scale, where(wide, b - a * ratio, b * ratio - a) / scale)

    def __abs__(self) -> Tensor:
        large, small = _by_size(self)
        ratio = where(small.eq(0), 0, small / large)
        infinite = abs(self.real).eq(math.inf) | abs(self.imag).eq(math.inf)
        return where(infinite, math.inf, large * apply("sqrt", 1 + ratio * ratio))

    def eq(self, other: Complex) -> Tensor:
        return self.real.eq(other.real) & self.imag.eq(other.imag)

    def precedes(self, other: Complex) -> Tensor:
        return (self.real < other.real) | (self.real.eq(other.real) & (self.imag < other.imag))


Number = Tensor | Complex
N = TypeVar("N", bound=Number)


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def part_type(dtype: DType) -> DType:
    return np.dtype(f"f{dtype.itemsize // 2}") if is_complex(dtype) else dtype


def parts(numbers: Iterable[Number]) -> list[Tensor]:
    return [part for x in numbers for part in ((x.real, x.imag) if isinstance(x, Complex) else [x])]


def from_parts(tensors: Sequence[Tensor], dtypes: Iterable[DType]) -> list[Number]:
    given = iter(tensors)
    return [Complex(next(given), next(given)) if is_complex(x) else next(given) for x in dtypes]


def conjugate_of(x: Number) -> Number:
    return x.conjugate() if isinstance(x, Complex) else x


def each_part(x: Number, function: Callable[[Tensor], Tensor]) -> Number:
    return x.map(function) if isinstance(x, Complex) else function(x)


def part_by_part(function: Callable[..., Tensor], *arguments: Any) -> Number:
    """For a function that does the same to both parts. It takes its real arguments as they are."""
    if not any(
        isinstance(y, Complex) for x in arguments for y in (x if isinstance(x, list) else [x])
    ):
        return function(*arguments)

    def part(x: Any, name: str) -> Any:
        if isinstance(x, list):
            return [part(y, name) for y in x]
        return getattr(x, name) if isinstance(x, Complex) else x

    return Complex(*(function(*part([*arguments], name)) for name in ("real", "imag")))


def stored_type(shape: Shape, dtype: DType) -> tuple[Shape, DType]:
    """In memory the two parts alternate, as NumPy has them."""
    return ((*shape, 2), part_type(dtype)) if is_complex(dtype) else (shape, dtype)


def to_stored(x: Number) -> Tensor:
    return stack([x.real, x.imag]) if isinstance(x, Complex) else x


def from_stored(x: Tensor, dtype: DType) -> Number:
    if not is_complex(dtype):
        return x
    return Complex(*(x.slice_axis(-1, range(n, n + 1)).reshape(*x.shape[:-1]) for n in (0, 1)))


def bilinear(product: Callable[[Tensor, Tensor], Tensor], a: Complex, b: Complex) -> Complex:
    real = product(a.real, b.real) - product(a.imag, b.imag)
    return Complex(real, product(a.real, b.imag) + product(a.imag, b.real))


def choose(condition: Tensor, a: N, b: N) -> N:
    return cast(N, part_by_part(where, condition, a, b))


def _by_size(z: Complex) -> tuple[Tensor, Tensor]:
    a, b = abs(z.real), abs(z.imag)
    return apply("maximum", a, b), apply("minimum", a, b)


def _constant(value: float, like: Complex) -> Complex:
    return Complex.of(full(like.shape, value, like.real.dtype))


def _is_zero(z: Complex) -> Tensor:
    return z.real.eq(0) & z.imag.eq(0)


def exp(z: Complex) -> Complex:
    size = apply("exponential", z.real)
    imag = where(z.imag.eq(0), z.imag, size * apply("sine", z.imag))
    return Complex(size * apply("cosine", z.imag), imag)


def expm1(z: Complex) -> Complex:
    half = apply("sine", z.imag * 0.5)
    real = apply("exponential_minus_one", z.real) * apply("cosine", z.imag) - 2 * half * half
    return Complex(real, exp(z).imag)


def log(z: Complex) -> Complex:
    large, small = _by_size(z)
    near_one = 0.5 * apply("log_plus_one", (large - 1) * (large + 1) + small * small)
    real = where((large > 0.5) & (large < 2), near_one, apply("log", abs(z)))
    return Complex(real, apply("atan2", z.imag, z.real))


def log1p(z: Complex) -> Complex:
    usual = log(z + 1)
    near_zero = 0.5 * apply("log_plus_one", z.real * (z.real + 2) + z.imag * z.imag)
    return Complex(where(_by_size(z)[0] < 0.5, near_zero, usual.real), usual.imag)


def sqrt(z: Complex) -> Complex:
    larger = apply("sqrt", 0.5 * abs(z.real) + 0.5 * abs(z))
    smaller = where(_is_zero(z), 0, abs(z.imag) / (2 * larger))
    imag = where(z.real < 0, larger, smaller)
    below = z.imag.bitcast(signed(z.imag.dtype)) < 0
    return Complex(where(z.real < 0, smaller, larger), where(below, -imag, imag))


def _sinh_cosh(x: Tensor) -> tuple[Tensor, Tensor]:
    up, down = (0.5 * apply("exponential_minus_one", y) for y in (x, -x))
    return up - down, up + down + 1


def sin(z: Complex) -> Complex:
    sinh, cosh = _sinh_cosh(z.imag)
    return Complex(apply("sine", z.real) * cosh, apply("cosine", z.real) * sinh)


def cos(z: Complex) -> Complex:
    sinh, cosh = _sinh_cosh(z.imag)
    return Complex(apply("cosine", z.real) * cosh, -(apply("sine", z.real) * sinh))


def tanh(z: Complex) -> Complex:
    """Kahan's form, in which nothing cancels."""
    tan, (sinh, cosh) = apply("tan", z.imag), _sinh_cosh(z.real)
    weight = 1 + tan * tan
    scale = 1 + weight * sinh * sinh
    far = abs(z.real) > 20
    fading = 4 * tan / weight * apply("exponential", -2 * abs(z.real))
    fading = where(abs(z.real).eq(math.inf), 0, fading)
    real = where(far, apply("sign", z.real), weight * sinh * cosh / scale)
    return Complex(real, where(far, fading, tan / scale))


def power(z: Complex, w: Complex) -> Complex:
    vanishes = _is_zero(z) & (w.real > 0)
    return choose(_is_zero(w), _constant(1, z), choose(vanishes, _constant(0, z), exp(w * log(z))))


FUNCTIONS: dict[str, Callable[..., Number]] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "abs": abs,
    "negate": Complex.__neg__,
    "multiply": Complex.__mul__,
    "divide": Complex.__truediv__,
    "maximum": lambda a, b: choose(a.precedes(b) | b.real.ne(b.real), b, a),
    "minimum": lambda a, b: choose(b.precedes(a) | b.real.ne(b.real), b, a),
    "sign": lambda z: choose(_is_zero(z), z, z.map(lambda part: part / abs(z))),
    "exponential": exp,
    "exponential_minus_one": expm1,
    "exp2": lambda z: exp(z.map(lambda part: part * math.log(2))),
    "log": log,
    "log2": lambda z: log(z).map(lambda part: part * (1 / math.log(2))),
    "log_plus_one": log1p,
    "sqrt": sqrt,
    "rsqrt": lambda z: _constant(1, z) / sqrt(z),
    "power": power,
    "sine": sin,
    "cosine": cos,
    "tanh": tanh,
    "tan": lambda z: -tanh(z.times_i()).times_i(),
    "logistic": lambda z: _constant(1, z) / (exp(-z) + 1),
    "atan2": lambda y, x: -log((x + y.times_i()) / sqrt(x * x + y * y)).times_i(),
}
