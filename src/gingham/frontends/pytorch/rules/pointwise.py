"""Arithmetic, comparisons and mathematical functions."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from gingham.base.dtypes import BOOL, F32, float_info, is_float
from gingham.base.errors import NotOnDeviceError
from gingham.frontends.pytorch.rules.table import (
    AtenOp,
    Exponent,
    Number,
    Value,
    cast,
    is_value,
    promoted,
    rule,
    working_type,
)
from gingham.graph.lowering import numerics, special
from gingham.graph.lowering.complex import Complex
from gingham.graph.lowering.special import copysign, exp, log, log1p, logaddexp, sqrt
from gingham.graph.tensor import Tensor, apply, where

Formula = Callable[..., Any]
HIGHEST_POLYGAMMA = 8


def in_common_type(op: AtenOp, arguments: tuple[Any, ...], floating: bool = False) -> list[Any]:
    dtype = promoted(*filter(is_value, arguments))
    if floating and not is_float(dtype):
        dtype = op.dtype if is_float(op.dtype) else F32
    return [cast(x, working_type(dtype)) if is_value(x) else x for x in arguments]


def pointwise(formulas: dict[str, Formula], floating: bool = False) -> None:
    """Each gets its operands in one type. If it is `floating`, integers become floats."""

    def register(names: str, formula: Formula) -> None:
        @rule(names)
        def lower(op: AtenOp, *arguments: Value) -> Any:
            return formula(*in_common_type(op, arguments, floating))

    for names, formula in formulas.items():
        register(names, formula)


def named(name: str) -> Formula:
    return functools.partial(apply, name)


maximum, minimum = named("maximum"), named("minimum")


def _rounding(name: str) -> Formula:
    return lambda x: apply(name, x) if is_float(x.dtype) else x


def trunc(x: Tensor) -> Tensor:
    return where(x < 0, apply("ceil", x), apply("floor", x)) if is_float(x.dtype) else x


def sign(x: Tensor) -> Tensor:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def clamp(x: Tensor, low: Tensor | float | None, high: Tensor | float | None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def lerp(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """Exact at both ends."""
    is_near = abs(weight) < 0.5
    return where(is_near, a, b) + where(is_near, weight, weight - 1) * (b - a)


def _times_logarithm(x: Tensor, y: Tensor, logarithm: Tensor) -> Tensor:
    return where(x.eq(0) & y.eq(y), 0, x * logarithm)


def _logit(x: Tensor, epsilon: Tensor | None) -> Tensor:
    x = x if epsilon is None else where(x < epsilon, epsilon, minimum(x, 1 - epsilon))
    return log(x / (1 - x))


def _signbit(x: Tensor) -> Tensor:
    return special.is_negative(x) if is_float(x.dtype) else x < 0


pointwise({
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "addcmul": lambda x, a, b, scale: x + scale * a * b,
    "maximum clamp_min": maximum,
    "minimum clamp_max": minimum,
    "fmax": lambda a, b: where(a.ne(a), b, where(b.ne(b), a, maximum(a, b))),
    "fmin": lambda a, b: where(a.ne(a), b, where(b.ne(b), a, minimum(a, b))),
    "clamp": clamp,
    "sign sgn": sign,
    "signbit": _signbit,
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "round": _rounding("round_nearest_even"),
    "trunc": trunc,
    "frac": lambda x: x - trunc(x),
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf) if is_float(x.dtype) else x.ne(x),
    "isposinf": lambda x: x.eq(math.inf) if is_float(x.dtype) else x.ne(x),
    "isneginf": lambda x: x.eq(-math.inf) if is_float(x.dtype) else x.ne(x),
    "heaviside": lambda x, tie: where(x.eq(0), tie, (x > 0).astype(x.dtype)),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift __lshift__": operator.lshift,
    "bitwise_right_shift __rshift__": operator.rshift,
})  # fmt: skip
pointwise({
    "addcdiv": lambda x, a, b, scale: x + scale * a / b,
    "lerp": lerp,
    "reciprocal": lambda x: 1 / x,
    "sqrt": sqrt,
    "rsqrt": named("rsqrt"),
    "exp": exp,
    "exp2": lambda x: apply("power", 2.0, x),
    "expm1": named("exponential_minus_one"),
    "log": log,
    "log2": numerics.log2,
    "log10": lambda x: log(x) / math.log(10),
    "log1p": log1p,
    "sin": named("sine"),
    "cos": named("cosine"),
    "tan": named("tan"),
    "tanh": named("tanh"),
    "atan": lambda x: apply("atan2", x, 1.0),
    "atan2": named("atan2"),
    "sigmoid": numerics.logistic,
    "logit": _logit,
    "logaddexp": logaddexp,
    "hypot": lambda a, b: abs(Complex(a, b)),
    "copysign": copysign,
    "xlogy": lambda x, y: _times_logarithm(x, y, log(y)),
    "special_xlog1py": lambda x, y: _times_logarithm(x, y, log1p(y)),
    "special_erfcx": special.erfcx,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    **{
        name: getattr(special, name)
        for name in "erf erfc erfinv lgamma digamma asin acos sinh cosh asinh acosh atanh".split()
    },
}, floating=True)  # fmt: skip


def _comparison(name: str, compare: Formula) -> None:
    @rule(name)
    def lower(_: AtenOp, a: Value, b: Value) -> Any:
        """A scalar is first rounded to the tensor's type."""
        dtype = promoted(a, b)
        return compare(*(cast(x, dtype).astype(working_type(dtype)) for x in (a, b)))


def _logical(name: str, combine: Formula) -> None:
    rule(f"logical_{name}")(lambda _, *operands: combine(*(cast(x, BOOL) for x in operands)))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name, getattr(Tensor, _name, None) or getattr(operator, _name))
for _name, _combine in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)):
    _logical(_name, _combine)
_logical("not", operator.invert)


@rule()
def bitwise_not(_: AtenOp, x: Tensor) -> Tensor:
    return ~x


@rule("where")
def select(op: AtenOp, condition: Tensor | Number, a: Value, b: Value) -> Tensor:
    return where(cast(condition, BOOL), cast(a, op.dtype), cast(b, op.dtype))


@rule()
def masked_fill(_: AtenOp, x: Tensor, mask: Tensor, value: Value) -> Tensor:
    return where(cast(mask, BOOL), cast(value, x.dtype), x)


@rule()
def nan_to_num(
    _: AtenOp, x: Tensor, nan: float | None, high: float | None, low: float | None
) -> Tensor:
    if not is_float(x.dtype):
        return x
    largest = float(float_info(x.dtype).max)
    high, low = largest if high is None else high, -largest if low is None else low
    finite = where(x.eq(math.inf), high, where(x.eq(-math.inf), low, x))
    return where(x.ne(x), nan or 0.0, finite)


@rule("round.decimals")
def round_to(op: AtenOp, x: Tensor, decimals: int) -> Tensor:
    (x,), scale = in_common_type(op, (x,)), 10.0 ** abs(decimals)
    if decimals < 0:
        return apply("round_nearest_even", x / scale) * scale
    return apply("round_nearest_even", x * scale) / scale


@rule()
def pow_(op: AtenOp, base: Value, exponent: Exponent) -> Tensor:
    x, power = in_common_type(op, (base, exponent))
    simple: dict[Any, Formula] = {2: lambda: x * x, 3: lambda: x * x * x}
    if is_float(x.dtype):
        simple |= {0.5: lambda: sqrt(x), -0.5: lambda: apply("rsqrt", x)}
        simple |= {-1: lambda: 1 / x, -2: lambda: 1 / (x * x)}
    result: Tensor = simple[exponent]() if exponent in simple else numerics.power(x, power)
    return result


# Division


def _operands_of_division(op: AtenOp, a: Value, b: Value) -> list[Tensor]:
    dividend, divisor = in_common_type(op, (a, b))
    if not (is_float(divisor.dtype) or isinstance(b, Number)):  # A scalar has been rehearsed.
        op.forbid(divisor.eq(0), divisor, RuntimeError, "ZeroDivisionError")
    return [dividend, divisor]


def _overshoots(rest: Tensor, divisor: Tensor) -> Tensor:
    """A division that truncates has gone up, where the floor lies below."""
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


@rule()
def fmod(op: AtenOp, a: Value, b: Value) -> Tensor:
    return apply("remainder", *_operands_of_division(op, a, b))


@rule()
def remainder(op: AtenOp, a: Value, b: Value) -> Tensor:
    x, y = _operands_of_division(op, a, b)
    return where(_overshoots(rest := apply("remainder", x, y), y), rest + y, rest)


@rule()
def floor_divide(op: AtenOp, a: Value, b: Value) -> Tensor:
    x, y = _operands_of_division(op, a, b)
    rest = apply("remainder", x, y)
    quotient = (x - rest) / y - _overshoots(rest, y).astype(x.dtype)
    if not is_float(x.dtype):
        return quotient
    whole = where(quotient.eq(0), copysign(quotient, x / y), apply("round_nearest_even", quotient))
    return where(y.eq(0), x / y, whole)


@rule()
def div(op: AtenOp, a: Value, b: Value, rounding: str | None = None) -> Tensor:
    if rounding == "floor":
        return floor_divide(op, a, b)
    if rounding == "trunc":
        return trunc(operator.truediv(*_operands_of_division(op, a, b)))
    quotient: Tensor = operator.truediv(*in_common_type(op, (a, b), floating=True))
    return quotient


@rule()
def polygamma(op: AtenOp, order: int, x: Tensor) -> Tensor:
    if order > HIGHEST_POLYGAMMA:
        raise NotOnDeviceError
    return special.polygamma(order, *in_common_type(op, (x,), floating=True))
