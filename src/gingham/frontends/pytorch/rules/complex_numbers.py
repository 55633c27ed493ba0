"""Complex arithmetic and Fourier transforms. A complex tensor reaches a rule as two real ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gingham.base.dtypes import F32, F64, is_float
from gingham.base.errors import NotOnDeviceError
from gingham.frontends.pytorch.rules import pointwise, products  # noqa: F401  It extends their rules.
from gingham.frontends.pytorch.rules.table import RULES, AtenOp, Value, cast, is_value, rule
from gingham.graph.lowering import fourier
from gingham.graph.lowering.complex import (
    FUNCTIONS,
    Complex,
    bilinear,
    conjugate_of,
    each_part,
    is_complex,
    part_type,
)
from gingham.graph.tensor import Tensor, apply

COMMON_NAMES = {"mul": "multiply", "div": "divide", "neg": "negate", "exp": "exponential"}
FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=None: a + (b if alpha is None else b.map(lambda x: x * alpha.real)),
    "sub": lambda a, b, alpha=None: a - (b if alpha is None else b.map(lambda x: x * alpha.real)),
    "abs": abs,
    "eq": Complex.eq,
    "ne": lambda a, b: ~a.eq(b),
    "sgn": lambda z: z.map(lambda x: apply("select", abs(z).eq(0), 0, x / abs(z))),
    **{name: FUNCTIONS[common] for name, common in COMMON_NAMES.items()},
}


def _extend(name: str, formula: Callable[..., Any]) -> None:
    for_reals = RULES[name].function

    @rule(name, takes_complex=True)
    def lower(op: AtenOp, *arguments: Value) -> Any:
        given = [x for x in arguments if isinstance(x, Complex)]
        if not given:
            return for_reals(op, *arguments)
        is_double = part_type(op.dtype) == F64 or (
            not is_complex(op.dtype) and any(x.real.dtype == F64 for x in given)
        )
        dtype = F64 if is_double else F32
        return formula(*(
            x.map(lambda y: y.astype(dtype)) if isinstance(x, Complex) else Complex.of(cast(x, dtype))
            for x in arguments
            if is_value(x) or isinstance(x, Complex)
        ))  # fmt: skip


for _name, _formula in FORMULAS.items():
    _extend(_name, _formula)


@rule("mm bmm", takes_complex=True)
def product(op: AtenOp, a: Any, b: Any) -> Any:
    if isinstance(a, Complex) != isinstance(b, Complex):
        raise NotOnDeviceError("its operands differ in type")
    if isinstance(a, Complex):
        return bilinear(products.matmul, a, b)
    return products.matmul(a, b, op.allows_tf32)


@rule("complex", takes_complex=True)
def from_parts(op: AtenOp, real: Tensor, imaginary: Tensor) -> Complex:
    return Complex(real, imaginary)


@rule(takes_complex=True)
def polar(_: AtenOp, size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * apply("cosine", angle), size * apply("sine", angle))


@rule("angle", takes_complex=True)
def angle_of(op: AtenOp, z: Tensor | Complex) -> Tensor:
    if isinstance(z, Complex):
        return apply("atan2", z.imag, z.real)
    return apply("select", z.ne(z), z.astype(op.dtype), (z < 0).astype(op.dtype) * math.pi)


@rule("_conj_physical", takes_complex=True)
def conjugate(_: AtenOp, z: Tensor | Complex) -> Tensor | Complex:
    return conjugate_of(z)


def _transformed(
    transform: Callable[[Any], Any], x: Any, dims: Sequence[int], scale: float
) -> Tensor | Complex:
    """The transform works on the last axes."""
    part = x.real if isinstance(x, Complex) else x
    if not is_float(part.dtype) or part.dtype.itemsize < 4:
        raise NotOnDeviceError
    order = [*part.other_axes(*dims), *dims]
    back = [order.index(axis) for axis in range(part.rank)]
    result = transform(each_part(x, lambda y: y.transpose(*order)))
    return each_part(result, lambda y: (y * scale).transpose(*back))


def _scale(lengths: Sequence[int], normalisation: int, is_inverse: bool) -> float:
    """Gingham's inverse already divides by the length."""
    return float(math.prod(lengths) ** (is_inverse - normalisation / 2))


@rule("_fft_c2c", takes_complex=True)
def fft(_: AtenOp, z: Complex, dims: list[int], normalisation: int, forward: bool) -> Any:
    scale = _scale(z.real.extents(dims), normalisation, not forward)
    return _transformed(lambda x: fourier.fft(x, range(-len(dims), 0), not forward), z, dims, scale)


@rule("_fft_r2c", takes_complex=True)
def real_fft(op: AtenOp, x: Tensor, dims: list[int], normalisation: int, onesided: bool) -> Any:
    if not onesided:
        return fft(op, Complex.of(x), dims, normalisation, True)
    lengths = x.extents(dims)
    return _transformed(
        lambda y: fourier.rfft(y, lengths), x, dims, _scale(lengths, normalisation, False)
    )


@rule("_fft_c2r", takes_complex=True)
def inverse_real_fft(op: AtenOp, z: Complex, dims: list[int], normalisation: int, last: int) -> Any:
    lengths = [op.shape[axis] for axis in dims]
    z = z.map(lambda x: x.slice_axis(dims[-1], range(last // 2 + 1)))
    return _transformed(
        lambda y: fourier.irfft(y, lengths), z, dims, _scale(lengths, normalisation, True)
    )
